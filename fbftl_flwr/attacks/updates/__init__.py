"""Colluding attacks on the updates themselves."""

from fbftl_flwr.attacks.updates.alie import Alie
from fbftl_flwr.attacks.updates.base import AttackRound, Goal, UpdateAttack
from fbftl_flwr.attacks.updates.fang import Fang
from fbftl_flwr.attacks.updates.gaussian import Gaussian
from fbftl_flwr.attacks.updates.ipm import Ipm
from fbftl_flwr.attacks.updates.mimic import Mimic
from fbftl_flwr.attacks.updates.min_max import MinMax
from fbftl_flwr.attacks.updates.min_sum import MinSum
from fbftl_flwr.attacks.updates.sign_flip import SignFlip
from fbftl_flwr.attacks.updates.tailored import Tailored

__all__ = [
    "Alie",
    "AttackRound",
    "Fang",
    "Gaussian",
    "Goal",
    "Ipm",
    "Mimic",
    "MinMax",
    "MinSum",
    "SignFlip",
    "Tailored",
    "UpdateAttack",
]
