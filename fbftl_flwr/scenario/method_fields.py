"""The scenario's keys that methods declare, as fields of the schema."""

import operator
from collections import defaultdict
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import Field

from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS, Setting

TYPES = {kind.__name__: kind for kind in (bool, int, float, str, type(None))}


def method_fields(section: str) -> dict[str, Any]:
    """Each field's type and `Field`, as `pydantic.create_model` takes them."""
    fields, readers = {}, defaultdict[str, dict[str, Setting]](dict)
    for stage, entries in CATALOGUE.items():
        for entry in entries if stage.section == section else ():
            if switch := entry.about.switch:
                fields[switch] = bool, Field(False, description=entry.about.summary)
            for setting in entry.settings:
                readers[setting.key].setdefault(entry.about.name, setting)
    readers.pop(TOLD_ATTACKERS, None)  # Its default follows from other keys.
    fields = {key: _field(own) for key, own in readers.items()} | fields
    return {key.partition(".")[2]: field for key, field in fields.items()}


def _field(readers: dict[str, Setting]) -> tuple[Any, Any]:
    """Methods may share a key. If their defaults differ, an unset key leaves each its own."""
    first, *others = readers.values()
    if any(
        (s.types, s.choices, s.limits) != (first.types, first.choices, first.limits) for s in others
    ):
        raise TypeError(f"{first.key} has other types or limits in {', '.join(readers)}")
    default, description, limits = first.default, first.help, dict[str, Any](first.limits)
    kinds: list[Any] = [TYPES[name] for name in first.types]
    if any((s.default, s.help) != (default, description) for s in others):
        default, kinds = None, [*kinds, type(None)]
        description = " ".join(
            f"`{name}`: {s.help} Default: {s.default}." for name, s in readers.items()
        )
    if first.choices:  # Limits apply to the numbers only.
        kinds = [Annotated[kind, Field(**limits)] for kind in kinds]
        kinds, limits = [*kinds, Literal[*first.choices]], {}
    return reduce(operator.or_, kinds), Field(default, description=description, **limits)
