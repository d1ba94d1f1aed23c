"""Backdoor attacks, in PyTorch alone."""

from fbftl_flwr.attacks.a3fl import A3fl
from fbftl_flwr.attacks.adaptive import Adaptive
from fbftl_flwr.attacks.backdoor import Backdoor
from fbftl_flwr.attacks.base import Attack, AttackContext, PerRoundAttack
from fbftl_flwr.attacks.fbftl import FbFtl
from fbftl_flwr.attacks.static import Cross, Dba, Pattern, Square, Watermark
from fbftl_flwr.attacks.tampering import Tampering

__all__ = [
    "A3fl",
    "Adaptive",
    "Attack",
    "AttackContext",
    "Backdoor",
    "Cross",
    "Dba",
    "FbFtl",
    "Pattern",
    "PerRoundAttack",
    "Square",
    "Tampering",
    "Watermark",
]
