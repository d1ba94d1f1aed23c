"""The attacks and defences to try, from the methods' own descriptions."""

import pkgutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fbftl_flwr.methods.catalogue import CATALOGUE, Entry
from fbftl_flwr.methods.stages import (
    ATTACK,
    DEFENCES,
    PRETRAINING,
    TAMPERING,
    UPDATE_ATTACK,
    Stage,
)
from fbftl_flwr.report.groups import NO_DEFENCE
from fbftl_flwr.report.naming import SWITCHES, attack_name, defence_name
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import suggest

Settings = Mapping[str, Any]

TAMPERING_SETTINGS = [own for entry in CATALOGUE[TAMPERING] for own in entry.settings]
UNTAMPERED = {own.key: own.default for own in TAMPERING_SETTINGS}
# Tampering that needs no number chosen for it.
AMPLIFIED = {own.key: own.choices[0] for own in TAMPERING_SETTINGS if own.choices}
ATTACK_OFF: dict[str, Any] = {stage.key: stage.off for stage in (ATTACK, UPDATE_ATTACK)}
ATTACK_OFF |= UNTAMPERED | dict.fromkeys(SWITCHES, False)
DEFENCE_OFF = {stage.key: stage.off for stage in DEFENCES}


@dataclass(frozen=True)
class Attack:
    name: str
    settings: Settings = field(compare=False)

    @classmethod
    def of(cls, settings: Settings) -> "Attack":
        own = {key: settings.get(key, off) for key, off in ATTACK_OFF.items()}
        tampering = [
            f"{key.partition('.')[2]}={own[key]}"
            for key, off in UNTAMPERED.items()
            if own[key] != off
        ]
        return cls(", ".join([attack_name(own) or ATTACK.off, *tampering]), own)

    def changed(self, changes: Settings) -> "Attack":
        return Attack.of({**self.settings, **changes})

    @cached_property
    def plain(self) -> "Attack":
        """Its poisoning of data alone."""
        return self.changed(UNTAMPERED | {UPDATE_ATTACK.key: UPDATE_ATTACK.off})


@dataclass(frozen=True)
class Defence:
    name: str
    settings: Settings = field(compare=False)  # Of the stages that it fills.
    slow: bool = False  # Whether the server must first train something for it.

    @classmethod
    def of(cls, settings: Settings, *, slow: bool = False) -> "Defence":
        own = {s.key: settings[s.key] for s in DEFENCES if settings.get(s.key) not in _off(s)}
        return cls(defence_name(own) or NO_DEFENCE, own, slow)

    def joined(self, other: "Defence") -> "Defence | None":
        """None if they fill the same stage."""
        if self.settings.keys() & other.settings.keys():
            return None
        return Defence.of({**self.settings, **other.settings}, slow=self.slow or other.slow)


def _off(stage: Stage) -> tuple[object, ...]:
    return None, stage.off, [], ()


NO_ATTACK, UNDEFENDED = Attack.of({}), Defence.of({})


def _class(entry: Entry) -> Any:
    return pkgutil.resolve_name(entry.path)


def _knows_rule(entry: Entry) -> bool:
    return getattr(_class(entry), "knows_rule", False)


def _entries(stages: Collection[Stage], only: Collection[str]) -> Iterator[tuple[Stage, Entry]]:
    for stage in stages:
        for entry in CATALOGUE[stage]:
            if entry.about.name != stage.off and (not only or entry.about.name in only):
                yield stage, entry


def check_names(option: str, names: Collection[str], stages: Collection[Stage]) -> None:
    known = list(dict.fromkeys(entry.about.name for _, entry in _entries(stages, ())))
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{option}: {unknown[0]!r} is unknown; {suggest(unknown[0], known)}")


def fixed_attacks(only: Collection[str]) -> list[Attack]:
    """Those that do not probe the rule."""
    return [
        Attack.of({stage.key: entry.about.name, entry.about.switch: True})
        for stage, entry in _entries((ATTACK, UPDATE_ATTACK), only)
        if not _knows_rule(entry)
    ]


def knowing_the_rule(attack: Attack) -> list[Attack]:
    return [
        attack.plain.changed({UPDATE_ATTACK.key: entry.about.name})
        for entry in CATALOGUE[UPDATE_ATTACK]
        if _knows_rule(entry)
    ]


def single_defences(only: Collection[str]) -> list[Defence]:
    """From the last stage back: those guard the finished model, whatever was done to it."""
    return [
        Defence.of(
            {stage.key: entry.about.name},
            slow=stage is PRETRAINING or hasattr(_class(entry), "learn"),
        )
        for stage, entry in _entries(DEFENCES[::-1], only)
    ]
