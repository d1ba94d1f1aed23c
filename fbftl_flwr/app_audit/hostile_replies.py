"""What attackers who own their clients do around the app's training: adapt, and change replies."""

import numpy as np
from torch import Tensor

from fbftl_flwr.app_audit.array_names import ArrayNames
from fbftl_flwr.app_audit.poisoning import Attacker
from fbftl_flwr.attacks import AttackContext, PerRoundAttack, Tampering
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.seeding import derive_rng


def adapted_trigger(
    attacker: Attacker, state: Arrays, earlier: Tensor | None, number: int
) -> Tensor | None:
    """The patch that the attackers share in this round, if theirs follows the global model."""
    backdoor, learner = attacker.backdoor, attacker.learner
    if not isinstance(backdoor.attack, PerRoundAttack):
        return None
    rng = derive_rng(attacker.scenario.seed, "adapting", number)
    member = (0, attacker.scenario.attackers)
    context = AttackContext(learner.reference, backdoor.target, rng, member, earlier)
    arrays = attacker.model.arrays(state)
    return backdoor.attack.adapt(learner, arrays, attacker.public, context).detach().cpu()


def tampered(
    tampering: Tampering,
    attacker: Attacker,
    names: ArrayNames,
    state: Arrays,
    reply: Arrays,
    replacing: float,
) -> Arrays:
    """`state` is the global model's. The app's optimiser is its own, so Neurotoxin's mask is laid
    over the finished update, and not over each step."""
    model, learner = attacker.model, attacker.learner
    before, after = model.arrays(state), model.arrays(state | names.to_own(reply))
    masks = tampering.masks(learner, before, learner.examples(attacker.public))
    for name, mask in zip(learner.parameter_names, masks, strict=False):
        after[name] = np.where(mask.cpu().numpy(), after[name], before[name])
    return names.to_sent(model.state(tampering.scaled(learner, before, after, replacing)), reply)
