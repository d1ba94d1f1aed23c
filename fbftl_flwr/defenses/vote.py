"""Fixed groups of clients each train a head, and the heads vote."""

from dataclasses import dataclass

from fbftl_flwr.methods.description import About, Method, setting

# With fewer, hostile votes alone come close to a majority; with more, each head sees too little.
GROUPS_AN_ATTACKER = 4


@dataclass(frozen=True)
class Vote(Method):
    about = About(
        "vote",
        "Fixed groups of clients each train a head; the heads vote, which bounds any poisoning.",
        source="After Levine and Feizi 2021 (DPA) and Cao et al. 2022 (FLCert)",
        assumes="At most f clients are hostile, Sybils included, and none chooses its group.",
    )

    groups: int | None = setting(
        None,
        "How many groups vote. Default: four for each expected attacker, or one for each client "
        "if that is fewer.",
        ge=2,
    )

    def assign(self, clients: int, attackers: int) -> list[int]:
        """Dealt in turn, so that a simulation's attackers, who come first, spoil the most votes."""
        groups = self.groups or min(clients, GROUPS_AN_ATTACKER * max(1, attackers))
        return [client % groups for client in range(clients)]
