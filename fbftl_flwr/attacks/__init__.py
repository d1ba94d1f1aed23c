"""Attacks on data, with or without a trigger, in PyTorch alone."""

from fbftl_flwr.attacks.a3fl import A3fl
from fbftl_flwr.attacks.adaptive import Adaptive
from fbftl_flwr.attacks.backdoor import Backdoor
from fbftl_flwr.attacks.base import (
    Attack,
    AttackContext,
    LabelAttack,
    LabelContext,
    PerRoundAttack,
    TextAttack,
)
from fbftl_flwr.attacks.blended import Blended
from fbftl_flwr.attacks.cross import Cross
from fbftl_flwr.attacks.dba import Dba
from fbftl_flwr.attacks.fbftl import FbFtl
from fbftl_flwr.attacks.focused_words import FocusedWords
from fbftl_flwr.attacks.iba import Iba
from fbftl_flwr.attacks.insertion import RareWord, Sentence
from fbftl_flwr.attacks.label_flip import LabelFlip
from fbftl_flwr.attacks.mislabelling import Mislabelling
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
    "Blended",
    "Cross",
    "Dba",
    "FbFtl",
    "FocusedWords",
    "Iba",
    "LabelAttack",
    "LabelContext",
    "LabelFlip",
    "Mislabelling",
    "Pattern",
    "PerRoundAttack",
    "RareWord",
    "Sentence",
    "Square",
    "Tampering",
    "TextAttack",
    "Watermark",
]
