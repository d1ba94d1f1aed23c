"""From the finished rounds to a `Result`."""

import torch

from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.compute import fast_dtype
from fbftl_flwr.errors import RunError
from fbftl_flwr.evaluation import ledger
from fbftl_flwr.hashing import Arrays, digest_arrays, under
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.store.environment import environment
from fbftl_flwr.store.result import Controlled, Rate, Result, Seconds


def conclude(plan: Plan, rounds: Rounds, model: Arrays, seconds: Seconds) -> Result:
    scenario, roster, scorer = plan.scenario, rounds.federation.roster, rounds.scorer
    last, attackers = rounds.lines[-1], set(roster.attackers)
    during = [line.attacked for line in rounds.lines if line.round in scenario.attack_rounds]
    faults = ledger.faults(rounds.lines)
    asked, spoilt = ledger.attempts(during, attackers)
    if roster.simulated and asked and spoilt == asked:
        cause = next(f.reason for f in faults if f.client in attackers and not f.control)
        raise RunError(f"No attacker's update reached the server, so nothing was measured: {cause}")
    pretrained_accuracy, pretrained_success = scorer.score(scorer.learner.pretrained)
    warnings = [*dict.fromkeys(roster.warnings), *_doubts(plan, pretrained_accuracy)]
    absent = not asked and bool(attackers or scenario.attackers)
    if spoilt:
        warnings.append(
            f"Faults stopped {spoilt} of the attackers' {asked} updates, so a low success rate "
            "does not show a working defence."
        )
    elif absent:
        warnings.append("No attacker took part in any round of the attack.")
    success = None
    if last.no_attackers.success and pretrained_success:
        success = Controlled(
            attacked=None if asked and spoilt == asked else last.attacked.success,
            no_attackers=last.no_attackers.success,
            pretrained=pretrained_success,
        )
    devices = {c: d for line in rounds.lines for c, d in line.attacked.devices.items()}
    trained, probe = under("model", rounds.attacked), scorer.probe
    measured = during or [last.attacked]
    return Result(
        scenario=scenario.model_dump(mode="json"),
        model_digest=digest_arrays(model),
        accuracy=last.attacked.accuracy.rate,
        accuracies=Controlled(
            attacked=last.attacked.accuracy,
            no_attackers=last.no_attackers.accuracy,
            pretrained=pretrained_accuracy,
        ),
        attack_success=success,
        attack_complete=None if success is None else not (spoilt or absent or roster.warnings),
        trigger=probe.describe(scorer.predictor, trained, lpips=scenario.uses_lpips)
        if probe
        else None,
        filter=None
        if scenario.defense.filter == "none"
        else ledger.filter_scores(measured, attackers),
        eraser=scorer.erasures(),
        aggregation=ledger.aggregation_scores(measured, attackers, scenario.told_attackers),
        clients=[
            participant.model_copy(update={"device": devices.get(partition)})
            for partition, participant in sorted(roster.participants.items())
        ],
        faults=faults,
        warnings=warnings,
        classes=list(plan.data.classes),
        target=plan.data.classes[plan.backdoor.target] if plan.backdoor else None,
        image_shape=list(plan.data.test.shape),
        seconds=seconds,
        environment=environment() | _hardware(scorer.learner.reference.device),
    )


def _doubts(plan: Plan, pretrained: Rate) -> list[str]:
    scenario, labels = plan.scenario, plan.data.test.labels
    commonest = int(labels.bincount().max()) / len(labels)
    if scenario.pretrain.epochs and pretrained.low <= commonest:
        return [
            f"The pre-trained model's accuracy, {pretrained.rate:.1%}, is no better than always "
            "guessing one class, so the other figures mean little."
        ]
    if (
        not scenario.pretrain.epochs
        and scenario.model.frozen
        and scenario.model.resolved_weights == "none"
    ):
        return ["The frozen backbone is random: pretrain.epochs is 0 and no weights were given."]
    return []


def _hardware(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return {"device": name, "precision": str(fast_dtype(device)).removeprefix("torch.")}
