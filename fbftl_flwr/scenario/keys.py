"""Scenarios as flat tables of dotted keys."""

from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario, Section


def _fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= _fields(type(field.default), f"{name}.")
        else:
            found[prefix + name] = field
    return found


FIELDS = _fields(Scenario)

# These change how long a run waits or where it computes, not what it measures.
OPERATIONAL = ("device", "clients.timeout", "clients.connect_timeout", "clients.min_replies")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        entries = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if twice := entries.keys() & flat.keys():
            raise InputError(f"{min(twice)} is set twice")
        flat |= entries
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {section} is set both as a value and as a table")
        table[name] = value
    return nested


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    return next((key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)), None)
