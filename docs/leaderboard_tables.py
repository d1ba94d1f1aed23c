"""Each rule against its worst attacker, from `experiments/results/leaderboard.csv`."""

from collections.abc import Iterator

import pandas as pd
from result_tables import PRETRAINED, TWIN, Selection, measured

from fbftl_flwr.report.formats import markdown_rows

NAME = "leaderboard"
ROW = ["data.partition", "rule"]
SUCCESS = "attack_success.attacked.rate"
PROVEN_ACCURACY = "certificate.clients.accuracy.rate"
PROVEN_SUCCESS = "certificate.clients.success_bound.rate"
# How much less harm still counts as the same: about half of one run's 95% interval.
NOISE = {"accuracy": 0.01, "backdoor": 0.03}


def _with_harm(runs: pd.DataFrame) -> pd.DataFrame:
    """A backdoor that ruined the model has no success, and counts as none."""
    backdoor = runs.attacker.str.contains("pattern")
    return runs.assign(
        aim=backdoor.map({True: "backdoor", False: "accuracy"}),
        harm=runs[SUCCESS].fillna(0).where(backdoor, runs[TWIN] - runs.accuracy),
    )


def worst_attackers(runs: pd.DataFrame) -> set[tuple[str, ...]]:
    """The two for each partition, rule and aim, on the first seed."""
    ranked = _with_harm(runs[runs.seed == "0"]).sort_values("harm", ascending=False, kind="stable")
    worst = ranked.groupby([*ROW, "aim"]).head(2)
    return set(worst[[*ROW, "attacker"]].itertuples(index=False, name=None))


def _confirmed(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs.groupby("attacker").seed.transform("count") == runs.seed.nunique()]


def _worst(runs: pd.DataFrame, aim: str) -> pd.DataFrame:
    confirmed = _confirmed(runs[runs.aim == aim])
    return confirmed[confirmed.attacker == confirmed.groupby("attacker").harm.mean().idxmax()]


def _across_seeds(rates: pd.Series) -> str:
    rates = 100 * rates.fillna(0)
    return f"{rates.mean():.1f} ({rates.min():.1f}-{rates.max():.1f})"


def _clean(runs: pd.DataFrame) -> float:
    return runs.groupby("seed")[TWIN].first().mean()


def board(only: Selection) -> str:
    runs = _with_harm(measured(NAME))
    runs = runs[runs["data.partition"].isin(only["data.partition"])]
    start, undefended, rows = runs[PRETRAINED].mean(), _clean(runs[runs.rule == "mean"]), []
    for rule, own in runs.groupby("rule", sort=False):
        harmed, backdoored = _worst(own, "accuracy"), _worst(own, "backdoor")
        kept = (_clean(own) - start) / (undefended - start)
        row = [f"`{rule}`", f"{100 * _clean(own):.1f}", f"{kept:.0%}" if kept > 0 else "none"]
        row += [_across_seeds(harmed.accuracy), harmed.attacker.iloc[0]]
        row += [_across_seeds(backdoored[SUCCESS]), backdoored.attacker.iloc[0]]
        row.append(f"{100 * backdoored['attack_success.no_attackers.rate'].mean():.1f}")
        rows.append((harmed.accuracy.mean(), row))
    header = ["Rule", "Accuracy, no attackers", "Gain kept", "Worst accuracy", "By"]
    header += ["Worst backdoor", "By", "Its control"]
    table = markdown_rows(header, [row for _, row in sorted(rows, reverse=True)])
    proven = runs.groupby("seed")[[PROVEN_ACCURACY, PROVEN_SUCCESS]].first().mean()
    return (
        f"{table}\nWithout federating, the accuracy is {100 * start:.1f}. Whatever four clients "
        f"send, the vote proves an accuracy of at least {100 * proven[PROVEN_ACCURACY]:.1f}, and "
        f"this trigger's success at most {100 * proven[PROVEN_SUCCESS]:.1f}.\n"
    )


def _margins(runs: pd.DataFrame) -> Iterator[tuple[str, str, str, float]]:
    """How much more harm `tailored` did than the best fixed attack, on the seeds that both ran."""
    for (partition, rule, aim), own in runs.groupby([*ROW, "aim"], sort=False):
        confirmed = _confirmed(own)
        tailored = confirmed.attacker.str.startswith("tailored").any()
        harms = (confirmed if tailored else own[own.seed == "0"]).groupby("attacker").harm.mean()
        ours = harms.index.str.startswith("tailored")
        yield partition, rule, aim, harms[ours].max() - harms[~ours].max()


def tailored() -> str:
    margins = list(_margins(_with_harm(measured(NAME))))
    behind = [
        f"`{rule}` ({aim}, {partition}, by {-100 * margin:.1f} points)"
        for partition, rule, aim, margin in margins
        if margin < -NOISE[aim]
    ]
    ahead = sum(margin > NOISE[aim] for _, _, aim, margin in margins)
    level = len(margins) - ahead - len(behind)
    return (
        f"Of the {len(margins)} comparisons, `tailored` does more harm than the best fixed attack "
        f"in {ahead}, as much in {level}, and less in {len(behind)}"
        f"{': ' * bool(behind)}{', '.join(behind)}.\n"
    )
