"""Backdoor attacks, in PyTorch alone."""

from fbftl_flwr.attacks.a3fl import A3fl
from fbftl_flwr.attacks.adaptive import Adaptive
from fbftl_flwr.attacks.backdoor import Backdoor
from fbftl_flwr.attacks.base import Attack, AttackContext, PerRoundAttack
from fbftl_flwr.attacks.cross import Cross
from fbftl_flwr.attacks.dba import Dba
from fbftl_flwr.attacks.fbftl import FbFtl
from fbftl_flwr.attacks.pattern import Pattern
from fbftl_flwr.attacks.square import Square
from fbftl_flwr.attacks.tampering import Tampering
from fbftl_flwr.attacks.watermark import Watermark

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
