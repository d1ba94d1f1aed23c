"""Multi-Krum."""

from dataclasses import dataclass

from fbftl_flwr.aggregators.krum import Krum
from fbftl_flwr.methods.description import About, setting


@dataclass(frozen=True)
class MultiKrum(Krum):
    """The unweighted mean of the `keep` best-ranked updates, n - f by default."""

    about = About(
        "multi-krum",
        "Averages the best n - f by Krum's score.",
        source="Blanchard et al. 2017",
        assumes="n > 2f + 2.",
    )

    keep: int | None = setting(None, "Updates that Multi-Krum averages. Default: n - f.", ge=1)

    @property
    def minimum(self) -> int:
        return max(super().minimum, (self.keep or 0) + self.attackers)

    def selected(self, count: int) -> int:
        return self.keep or count - self.attackers
