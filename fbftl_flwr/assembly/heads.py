"""A scenario's groups of clients, and whether its model can take their heads."""

from collections import Counter

from fbftl_flwr.aggregators.base import minimum_updates
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.model import trains_head_only
from fbftl_flwr.methods.stages import ENSEMBLE
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.heads import TRAINING, USE_SGD, is_closed_form
from fbftl_flwr.training.closed_form import MAX_WIDTH, last_layer


def assign_groups(methods: Methods) -> tuple[int, ...]:
    """Each client's group; empty without an ensemble."""
    if (ensemble := methods.of(ENSEMBLE)) is None:
        return ()
    count = methods.scenario.clients.count
    if (asked := getattr(ensemble, "groups", None) or 2) > count:
        raise InputError(f"defense.groups: {asked} groups need as many clients, not {count}")
    groups = tuple(map(int, ensemble.assign(count, methods.scenario.hostile_clients)))
    sizes = Counter(groups)
    if len(groups) != count or len(sizes) < 2 or sorted(sizes) != list(range(len(sizes))):
        raise InputError(
            f"{ENSEMBLE.key}: `assign` must put each client in one of two or more groups, which "
            "are numbered from 0 without a gap"
        )
    if (needed := minimum_updates(methods.aggregator)) > min(sizes.values()):
        raise InputError(
            f"defense.aggregator: it runs within each group and needs {needed} clients, but a "
            f"group has {min(sizes.values())}; lower defense.groups"
        )
    return groups


def check_heads(methods: Methods, model: TransferModel) -> None:
    closed_form, votes = is_closed_form(methods.scenario), methods.of(ENSEMBLE) is not None
    if (votes or closed_form) and not trains_head_only(methods.scenario, model):
        raise InputError(
            f"{ENSEMBLE.key if votes else TRAINING}: it needs a head on a frozen backbone, but "
            "here clients train the backbone too; set model.frozen=true"
        )
    if closed_form and (not (found := last_layer(model)) or found[1].in_features > MAX_WIDTH):
        raise InputError(
            f"{TRAINING}: a closed form needs a head that ends in a linear layer with a bias and "
            f"at most {MAX_WIDTH} inputs; set model.head_layers=2, or {USE_SGD}"
        )
