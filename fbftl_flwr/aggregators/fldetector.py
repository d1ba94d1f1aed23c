"""FLDetector (Zhang et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.clustering import split_in_two
from fbftl_flwr.aggregators.linalg import gram, normalised, row_norms, weighted_sum
from fbftl_flwr.aggregators.matrix import Differences, Floats, Layer
from fbftl_flwr.aggregators.median import Median
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.methods.description import About, Method, setting

LEAST_ERRORS = 3  # Of a client, before it is judged.
LEAST_JUDGED = 4  # So that the median is taken of three or more.
REFERENCES = 10


def hessian_product(moves: Sequence[Floats], changes: Sequence[Floats], move: Floats) -> Floats:
    """L-BFGS's estimate of how an update changes when the model makes `move`, from the earlier
    moves and the changes that followed them, oldest first (Byrd et al. 1994)."""
    count, rows = len(moves), Differences.of([*moves, *changes, move])
    products = gram(rows)
    squares, mixed = products[:count, :count], products[:count, count:-1]
    scale = mixed[-1, -1] / squares[-1, -1]
    lower = np.tril(mixed, -1)
    middle = np.block([[scale * squares, lower], [lower.T, -np.diag(np.diag(mixed))]])
    factors = np.repeat([scale, 1], count)
    solved = np.linalg.lstsq(middle, factors * products[-1, :-1])[0]  # It may be singular.
    return weighted_sum(rows, np.append(-factors * solved, scale))


def upper_cluster(scores: Floats, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Nobody, unless the gap statistic prefers two clusters to one (Tibshirani et al. 2001)."""
    uniform = rng.random((REFERENCES, len(scores)))
    in_two = np.array([split_in_two(own)[0] for own in uniform])
    margin = np.log(in_two).std() * np.sqrt(1 + 1 / REFERENCES)
    by_chance = in_two.mean() / uniform.var(axis=1).mean()
    left, lowest = split_in_two(scores)
    separate = np.ptp(scores) > 1e-9 and left * np.exp(margin) < by_chance * scores.var()
    return (scores >= lowest) & separate


@dataclass(frozen=True)
class FLDetector(Method):
    """Predict each client's update from its last one. If the mean errors over recent rounds form
    two clusters, leave out the upper one. Take the median of the rest, as the authors' code does.

    The paper waits 50 rounds, stops at its first detection and trains again without the accused.
    This judges from round 5, anew in every round, and never leaves out half or more. A client
    has an error only for a round that follows one in which it took part.
    """

    about = About(
        "fldetector",
        "Leaves out clients whose updates are hard to predict, then takes the median.",
        source="Zhang et al. 2022",
        assumes="Attackers are an erratic minority, and clients return in every round.",
    )

    window: int = setting(10, "Rounds that FLDetector remembers.", key="fldetector_window", ge=1)

    def aggregate(self, updates: Updates) -> Combined:
        rows, senders = updates.differences, list(map(str, updates.senders))
        model = updates.layout.flatten(updates.model).astype(rows.dtype)
        past = updates.state if len(updates.state.get("model", ())) == len(model) else {}
        move = model - past.get("model", model)
        moves, changes = (_in_order(under(name, past)) for name in ("moves", "changes"))
        sent = {sender: rows.row(index) for index, sender in enumerate(senders)}
        errors = under("errors", past)
        if moves:
            drift = hessian_product(moves, changes, move)
            for sender, error in _errors(under("sent", past), sent, drift).items():
                errors[sender] = np.append(errors.get(sender, []), error)[-self.window :]
        admitted, note = self._judge([errors.get(own, np.empty(0)) for own in senders], updates.rng)
        median = Median().aggregate(replace(updates, differences=rows.of_rows(admitted)))
        if move.any():
            moves, changes = [*moves, move], [*changes, median.update - past["step"]]
        state = {"model": model, "step": median.update.copy()}
        state |= prefixed("sent", sent) | prefixed("errors", errors)
        for name, vectors in (("moves", moves), ("changes", changes)):
            state |= {f"{name}/{age}": own for age, own in enumerate(vectors[-self.window :])}
        shares = np.zeros(len(updates))
        shares[admitted] = median.shares
        return Combined(median.update, shares, note, state)

    def _judge(
        self, errors: Sequence[Floats], rng: np.random.Generator
    ) -> tuple[NDArray[np.intp], str]:
        everyone = np.arange(len(errors))
        judged = np.flatnonzero([len(own) >= min(LEAST_ERRORS, self.window) for own in errors])
        if len(judged) < LEAST_JUDGED:
            return everyone, "too few clients have a history to judge by; all were admitted"
        accused = judged[upper_cluster(np.array([errors[i].mean() for i in judged.tolist()]), rng)]
        if 2 * len(accused) >= len(judged):
            return everyone, "half of the clients or more are erratic; all were admitted"
        return np.setdiff1d(everyone, accused), ""


def _in_order(numbered: Arrays) -> list[Floats]:
    return [numbered[str(number)] for number in range(len(numbered))]


def _errors(before: Arrays, now: Arrays, drift: Floats) -> dict[str, float]:
    """Scaled to a mean of 1, so that rounds with more or fewer clients compare."""
    if not (both := [sender for sender in now if sender in before]):
        return {}
    changes = (Differences([Layer(drift, [now[sender] - before[sender]])]) for sender in both)
    errors = np.concatenate([row_norms(change) for change in changes])
    return dict(zip(both, (len(both) * normalised(errors)).tolist(), strict=True))
