"""An attack of your own: `fbftl run --set attack.name=stripe_attack.py:Stripe`."""

from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks import AttackContext


@dataclass
class Stripe:
    rows: int = 3

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        pixels[:, :, : self.rows] = 1.0
        return pixels
