"""The built-in aggregation rules that need nothing but settings."""

from fbftl_flwr import aggregators
from fbftl_flwr.scenario.schema import Scenario


def builtin_aggregator(scenario: Scenario) -> aggregators.Aggregator:
    defense, attackers = scenario.defense, scenario.assumed_attackers
    flame_noise = aggregators.Flame.noise if defense.noise is None else defense.noise
    rules: dict[str, aggregators.Aggregator] = {
        "mean": aggregators.Mean(),
        "median": aggregators.Median(),
        "trimmed-mean": aggregators.TrimmedMean(attackers),
        "around-median": aggregators.AroundMedian(attackers),
        "krum": aggregators.Krum(attackers),
        "multi-krum": aggregators.MultiKrum(attackers, defense.keep),
        "bulyan": aggregators.Bulyan(attackers),
        "rfa": aggregators.Rfa(),
        "clip": aggregators.Clip(defense.clip_norm, defense.noise or 0.0),
        "rlr": aggregators.Rlr(defense.votes),
        "foolsgold": aggregators.FoolsGold(),
        "flame": aggregators.Flame(flame_noise, defense.compare),
    }
    return rules[defense.aggregator]
