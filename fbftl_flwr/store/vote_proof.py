"""What a vote of heads proves against hostile clients."""

from fbftl_flwr.store.rate import Rate, Stored


class ClientBounds(Stored):
    """Whatever so many clients send, on the images that were scored."""

    attackers: int
    accuracy: Rate  # At least this.
    success_bound: Rate | None  # At most this; None without a trigger.


class ClientsProof(ClientBounds):
    groups: int
    failed_groups: list[int]  # Their votes count as hostile, besides those of `attackers`.
    # True if the triggers were made for the attacked model, so that others would face another.
    adapted_triggers: bool
    curve: list[ClientBounds]  # For 0, 1, 2 and more attackers, until nothing is proven.
