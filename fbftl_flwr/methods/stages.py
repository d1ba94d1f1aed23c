"""The stages of an audit that a method can fill."""

from typing import NamedTuple


class Stage(NamedTuple):
    title: str
    section: str  # Of the scenario, in which its methods' settings lie.
    key: str  # The setting that chooses its method. With none, its methods always run.
    off: str  # The choice that is no attack, or no defence.
    options: str  # The table of arguments for a user's own class.
    marks: tuple[str, ...]  # A class fills this stage if it has a function of one of these names.


ATTACK = Stage(
    "Attacks", "attack", "attack.name", "none", "attack.options", ("apply", "rewrite", "relabel")
)
TAMPERING = Stage("Update tampering, with any attack", "attack", "", "", "", ("scaled",))
UPDATE_ATTACK = Stage(
    *("Update attacks", "attack", "attack.update", "none"), *("attack.update_options", ("craft",))
)
PRETRAINING = Stage(
    *("Pre-training defences", "defense", "defense.pretraining", "none"),
    *("defense.pretraining_options", ("pretrain",)),
)
FILTER = Stage(
    *("Sample filters", "defense", "defense.filter", "none"),
    *("defense.filter_options", ("keep", "restore")),
)
PREAGGREGATION = Stage(
    *("Steps before aggregation", "defense", "defense.preaggregation", "none"),
    *("defense.preaggregation_options", ("preaggregate",)),
)
AGGREGATOR = Stage(
    *("Aggregators", "defense", "defense.aggregator", "mean"),
    *("defense.aggregator_options", ("aggregate",)),
)
ENSEMBLE = Stage(
    *("Ensembles", "defense", "defense.ensemble", "none"),
    *("defense.ensemble_options", ("assign",)),
)
REPAIR = Stage(
    *("Repairs after training", "defense", "defense.repair", "none"),
    *("defense.repair_options", ("repair",)),
)
INFERENCE = Stage(
    *("Defences at inference", "defense", "defense.inference", "none"),
    *("defense.inference_options", ("deploy",)),
)

DEFENCES = (PRETRAINING, FILTER, PREAGGREGATION, AGGREGATOR, ENSEMBLE, REPAIR, INFERENCE)
CHOSEN = (ATTACK, UPDATE_ATTACK, *DEFENCES)
STAGES = (ATTACK, TAMPERING, UPDATE_ATTACK, *DEFENCES)

# The functions that are given one kind of input. The others see labels, updates or embeddings.
INPUTS = {"apply": "images", "pretrain": "images", "deploy": "images", "rewrite": "texts"}


def fills(method: object, stage: Stage) -> bool:
    return any(callable(getattr(method, name, None)) for name in stage.marks)


def inputs_needed(method: object, stage: Stage) -> str | None:
    """None if it works on any kind of input."""
    return next((INPUTS.get(name) for name in stage.marks if hasattr(method, name)), None)
