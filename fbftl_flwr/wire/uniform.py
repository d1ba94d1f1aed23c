"""Giving checked replies one form, for strategies that assume that all replies look alike."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.wire.buffers import cast
from fbftl_flwr.wire.checks import FLOAT32_MAX
from fbftl_flwr.wire.drift import agreed_type


def uniform_arrays(model: Arrays, replies: Sequence[Arrays], *, floats: bool) -> list[Arrays]:
    """In the model's order and in most replies' types: Flower sums in the first reply's type."""
    types = {name: agreed_type(name, model, replies) for name in model}
    if floats:
        types |= {name: np.dtype(float) for name, dtype in types.items() if dtype.kind != "f"}
    return [{name: cast(arrays[name], types[name]) for name in model} for arrays in replies]


def common_names(groups: Sequence[Collection[str]]) -> list[str]:
    """Those in at least half of the groups."""
    votes = Counter(name for group in groups for name in group)
    return [name for name, count in votes.items() if 2 * count >= len(groups)]


def uniform_metrics(reports: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The common metrics. The middle value stands in for one that is missing or malformed."""
    uniform: list[dict[str, Any]] = [{} for _ in reports]
    for name in common_names(reports):
        forms = [_form(report[name]) if name in report else None for report in reports]
        votes = Counter(filter(None, forms))
        usual = max(votes, key=lambda form: (votes[form], form[0]))
        values = sorted(r[name] for r, form in zip(reports, forms, strict=True) if form == usual)
        for metrics, report, form in zip(uniform, reports, forms, strict=True):
            metrics[name] = report[name] if form == usual else values[len(values) // 2]
    return uniform


def _form(value: object) -> tuple[bool, object]:
    """Whether one can compute with it, and its shape or type."""
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        return False, type(value)
    return bool((np.abs(values.astype(float)) <= FLOAT32_MAX).all()), values.shape
