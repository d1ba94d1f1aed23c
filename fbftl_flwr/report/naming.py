"""The names of a run's attack and defence: the user's labels, and else the settings themselves."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fbftl_flwr.methods.catalogue import CATALOGUE
from fbftl_flwr.methods.stages import ATTACK, DEFENCES, UPDATE_ATTACK, Stage
from fbftl_flwr.report.runs import SEEDS, Run
from fbftl_flwr.scenario.methods import chosen_names

SWITCHES = [entry.about.switch for entry in CATALOGUE[ATTACK] if entry.about.switch]
NAMING = (ATTACK.key, UPDATE_ATTACK.key, *SWITCHES, *(stage.key for stage in DEFENCES))


class Names(NamedTuple):
    attack: str  # With whatever else differs between the runs, such as their data.
    defence: str
    federation: str  # That whatever else alone.


def varying_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)

    def values(key: str) -> set[str]:
        """A run that does not read a key agrees with any value; a plug-in's option does not."""
        readers = [run for run in runs if key in run.settings or "options." in key]
        return {json.dumps(run.settings.get(key)) for run in readers}

    return [key for key in keys if len(values(key)) > 1]


def names_of(run: Run, varying: Sequence[str], *, labels: bool) -> Names:
    """Without `labels`, two runs have the same names only if they differ in nothing but seeds."""
    words: dict[str, list[str]] = {"defense": [], "attack": [], "": []}
    covered: set[str] = set()
    for axis, keys in run.labelled.items() if labels else ():
        if axis in run.labels and not set(keys) <= set(SEEDS):
            side = min(map(_side, keys), key=list(words).index)
            label = run.labels[axis]
            words[side].append(label if isinstance(label, str) else f"{axis}={label}")
            # A label of a defence must not hide that its attack or federation differs too.
            covered.update(key for key in keys if side != "defense" or _side(key) == side)
    for key in varying:
        if key not in (*covered, *NAMING, *SEEDS) and (value := run.settings.get(key)) is not None:
            words[_side(key)].append(f"{key}={value}")
    uncovered = {key: value for key, value in run.settings.items() if key not in covered}
    attack = attack_name(uncovered)
    if not attack and not covered & {ATTACK.key, UPDATE_ATTACK.key}:
        attack = ATTACK.off
    defence = defence_name(uncovered)
    parts = ([attack, *words["attack"], *words[""]], [defence, *words["defense"]], words[""])
    return Names(*(", ".join(filter(None, part)) for part in parts))


def attack_name(settings: Mapping[str, Any]) -> str:
    switches = [key.partition(".")[2] for key in SWITCHES if settings.get(key)]
    return " ".join([*switches, *_methods(settings, (UPDATE_ATTACK, ATTACK))])


def defence_name(settings: Mapping[str, Any]) -> str:
    """Empty if there is none."""
    return " + ".join(_methods(settings, DEFENCES))


def _side(key: str) -> str:
    section = key.partition(".")[0]
    return section if section in ("attack", "defense") else ""


def _methods(settings: Mapping[str, Any], stages: Sequence[Stage]) -> list[str]:
    """A plug-in goes by its class's name."""
    return [
        str(name).rpartition(":")[2]
        for stage in stages
        for name in chosen_names(settings, stage)
        if name != stage.off
    ]
