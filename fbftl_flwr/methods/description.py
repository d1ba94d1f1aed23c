"""What a method's class says about itself. The schema, `fbftl list` and the manual follow."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Literal, get_args, get_origin

from fbftl_flwr.runtime.errors import InputError

# A pre-trained model; public images; some of those, kept out of pre-training; and for those to
# stand for future inputs, which have no near copies in the training data as clients' images may.
Need = Literal["pretrained", "public", "calibration", "unrelated calibration"]

LIMITS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


@dataclass(frozen=True)
class About:
    name: str
    summary: str
    source: str = ""
    assumes: str = ""
    needs: tuple[Need, ...] = ()
    excludes: tuple[str, ...] = ()  # The keys of stages that must be off beside it.
    ignores: tuple[str, ...] = ()  # The audit's own keys that mean nothing with it.
    switch: str = ""  # A key that, when true, runs this in place of the method of the same name.


def setting(
    default: Any = MISSING,
    help: str = "",
    *,
    key: str = "",
    only_with: Mapping[str, Sequence[object]] | None = None,
    **limits: float,
) -> Any:
    """A field that a scenario sets, under `key` if that is not the field's own name.

    `only_with` lists the values that other keys must have for this one to be read. The limits are
    `ge`, `gt`, `le` and `lt`.
    """
    declared = {"help": help, "key": key, "only_with": dict(only_with or {}), "limits": limits}
    return field(default=default, metadata=declared)


def declared_settings(method: Any) -> list["Field[Any]"]:
    return (
        [own for own in fields(method) if "limits" in own.metadata] if is_dataclass(method) else []
    )


class Method:
    """Base of a dataclass whose fields are settings. It checks them when it is made."""

    about: ClassVar[About]

    def __post_init__(self) -> None:
        for own in declared_settings(self):
            value, name = getattr(self, own.name), f"{type(self).__name__}: {own.name}"
            if get_origin(own.type) is Literal and value not in get_args(own.type):
                raise InputError(f"{name} must be one of {get_args(own.type)}, but is {value!r}")
            for limit, bound in own.metadata["limits"].items():
                holds, words = LIMITS[limit]
                if value is not None and not isinstance(value, str) and not holds(value, bound):
                    raise InputError(f"{name} must be {words} {bound}, but is {value}")


def needs_of(method: object) -> tuple[Need, ...]:
    about = getattr(method, "about", None)
    return about.needs if isinstance(about, About) else ()
