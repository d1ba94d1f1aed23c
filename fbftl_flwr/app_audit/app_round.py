"""What happened in one round of the app."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fbftl_flwr.app_audit.nodes import Observed
from fbftl_flwr.disk.files import read_arrays
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.wire.combine import RoundRecord


@dataclass
class AppRound:
    record: RoundRecord
    file: Path  # The global model after it, under the network's own names.
    trigger: Tensor | None = None
    observed: dict[int, Observed] = field(default_factory=dict)
    replies: dict[int, str] = field(default_factory=dict)  # Digests, before any update attack.
    summed: bool = False  # Under secure aggregation, each reply is the sum of all.
    clean: list[Arrays] = field(default_factory=list)  # What attackers send without poison.
    crafted: list[int] = field(default_factory=list)  # Those whose update an attack replaced.
    seconds: float = 0.0

    @property
    def state(self) -> Arrays:
        return read_arrays(self.file)[0]

    @property
    def poisoned(self) -> list[int]:
        return sorted(node for node, seen in self.observed.items() if seen.poisoned)

    def note_outcome(self, counts: dict[int, float], ruled: RoundRecord | None) -> None:
        """`counts` are of the nodes that replied, and `ruled` is our rule's record, if it ran."""
        record, total = self.record, sum(counts.values()) or 1
        record.missing = [n for n in record.sampled if n not in counts and n not in record.failed]
        if ruled is None:
            record.shares = {node: count / total for node, count in counts.items()}
            record.note = "shares of the claimed examples; the app's strategy may weigh otherwise"
            return
        # The old API names its clients with text.
        record.shares = {int(node): share for node, share in ruled.shares.items()}
        record.rejected = {int(node): reason for node, reason in ruled.rejected.items()}
        record.evidence = {int(node): value for node, value in ruled.evidence.items()}
        record.abstained = list(map(int, ruled.abstained))
        record.capped, record.note = list(map(int, ruled.capped)), ruled.note

    def account(self) -> dict[str, Any]:
        poisoned = sorted({*self.poisoned, *self.crafted})
        return asdict(self.record) | {"devices": {}, "confusions": {}, "poisoned": poisoned}
