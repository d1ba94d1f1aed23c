"""Clients and mods for any Flower app."""

from fbftl_flwr.clients.backbone import backbone_mod
from fbftl_flwr.clients.base import BenignClient
from fbftl_flwr.clients.filtering import FilteringClient
from fbftl_flwr.clients.malicious import MaliciousClient

__all__ = ["BenignClient", "FilteringClient", "MaliciousClient", "backbone_mod"]
