"""From the finished rounds to a `Result`."""

import statistics
from collections.abc import Iterator, Sequence, Set
from typing import Literal

import torch

from fbftl_flwr.assembly.model import trains_head_only
from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.disk.hashing import Arrays, digest_arrays, under
from fbftl_flwr.evaluation import round_statistics
from fbftl_flwr.evaluation.patch_proof import overspending, prove_patches
from fbftl_flwr.evaluation.verdict import judged
from fbftl_flwr.runtime.compute import fast_dtype
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.runtime.progress import Stopwatch
from fbftl_flwr.scenario.unread import ignored_settings
from fbftl_flwr.server_app.repair_scores import repair_scores
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.server_app.vote_proof import prove_clients
from fbftl_flwr.store.environment import environment
from fbftl_flwr.store.origin import Origin
from fbftl_flwr.store.outcomes import Outcomes
from fbftl_flwr.store.result import BranchRound, Certificate, Controlled, Rate, Result, Seconds


def conclude(
    plan: Plan, rounds: Rounds, model: Arrays, stopwatch: Stopwatch, origin: Origin
) -> tuple[Result, Outcomes]:
    scenario, roster, scorer = plan.scenario, rounds.federation.roster, rounds.scorer
    attackers = set(roster.attackers)
    during = round_statistics.attacked_rounds(
        rounds.lines, scenario.attack.start, scenario.attack.stop
    )
    faults = round_statistics.faults(rounds.lines)
    asked, spoilt = round_statistics.attempts(during, attackers)
    if roster.simulated and asked and spoilt == asked:
        cause = next(f.reason for f in faults if f.client in attackers and not f.control)
        raise RunError(f"No attacker's update reached the server, so nothing was measured: {cause}")
    attacked, twin = rounds.final_scores(rounds.attacked), rounds.final_scores(rounds.twin)
    pretrained = scorer.measure(scorer.learner.pretrained)
    twin_model = under("model", rounds.twin)
    patch = prove_patches(scorer, plan.data.classes, twin_model, twin, attacked, pretrained)
    idle = round_statistics.idle_updates(during, attackers)
    copies = plan.data.test_copies + sum(p.test_copies for p in roster.participants.values())
    warnings = [
        *dict.fromkeys(roster.warnings),
        *_doubts(plan, pretrained.accuracy),
        *_weakened(asked, spoilt, idle),
        *_outnumbered(during, attackers, plan.methods.told_attackers),
        *overspending(patch, scenario.model_dump()["defense"]["veto_cost"]),
        *plan.data.warnings,
        *(
            f"Client {client.partition} left out {client.test_copies:,} copies of test images."
            for client in roster.participants.values()
            if client.test_copies
        ),
    ]
    # Under skewed data some attackers often hold nothing, which is part of what is measured.
    complete = not (spoilt or 2 * idle > asked or roster.warnings)
    devices = {c: d for line in rounds.lines for c, d in line.attacked.devices.items()}
    trained, triggered_set = under("model", rounds.attacked), scorer.triggered_set
    update_attack = plan.methods.update_attack if attackers else None
    measured = during or [line.attacked for line in rounds.lines[-1:]]
    vote = prove_clients(rounds)
    result = Result(
        scenario=scenario.model_dump(mode="json"),
        model_digest=digest_arrays(model),
        accuracy=attacked.accuracy.rate,
        accuracies=Controlled[Rate](
            attacked=attacked.accuracy, no_attackers=twin.accuracy, pretrained=pretrained.accuracy
        ),
        attack_success=None
        if triggered_set is None
        else Controlled[Rate | None](
            attacked=attacked.success, no_attackers=twin.success, pretrained=pretrained.success
        ),
        attack_complete=complete if attackers or triggered_set else None,
        knowledge=scenario.attack.knowledge if update_attack else None,
        knew_rule=getattr(update_attack, "knows_rule", False) if update_attack else None,
        model_changed=rounds.changed_model if rounds.lines else None,
        head=_head(plan),
        trigger=triggered_set.describe(
            scorer.predictor, trained, plan.data.classes, lpips=plan.methods.measures_lpips
        )
        if triggered_set
        else None,
        filter=None
        if plan.methods.filter is None or not rounds.lines
        else round_statistics.filter_scores(measured, attackers),
        eraser=scorer.flagged(),
        repair=repair_scores(rounds, pretrained),
        aggregation=round_statistics.aggregation_scores(
            measured, attackers, plan.methods.told_attackers
        ),
        suspicion=round_statistics.suspicion(rounds.lines, attackers, scenario.attack.stop),
        clients=[
            participant.model_copy(update={"device": devices.get(partition)})
            for partition, participant in sorted(roster.participants.items())
        ],
        faults=faults,
        warnings=[*warnings, *vote.warnings],
        certificate=Certificate(clients=vote.proof, patch=patch) if vote.proof or patch else None,
        classes=list(plan.data.classes),
        target=plan.data.classes[plan.backdoor.target] if plan.backdoor else None,
        inputs=plan.data.test.modality.name,
        image_shape=list(plan.data.test.shape),
        seconds=Seconds(
            **stopwatch.stages,
            median_round=statistics.median([line.attacked.seconds for line in rounds.lines] or [0]),
            total=stopwatch.total,
        ),
        environment=environment() | _hardware(scorer.learner.reference.device),
        test_copies=copies,
        ignored_settings=ignored_settings(
            scenario, trained_head=plan.pretrainer.initial.trained_head
        ),
        origin=origin,
    )
    outcomes = scorer.outcomes(attacked, twin, pretrained)
    return judged(result, rounds.lines, outcomes), outcomes


def _head(plan: Plan) -> Literal["given", "own", "new"]:
    model = plan.pretrainer.initial
    if model.trained_head:
        return "given"
    return "own" if model.own_head and plan.scenario.model.resolved_weights == "none" else "new"


def _weakened(asked: int, spoilt: int, idle: int) -> Iterator[str]:
    if 0 < spoilt < asked:
        yield (
            f"Faults stopped {spoilt} of the attackers' {asked} updates, so a low success rate "
            "does not show a working defence."
        )
    if 0 < idle < asked - spoilt:
        yield f"In {idle} of the attackers' {asked} updates, the attacker had nothing to poison."


def _outnumbered(
    rounds: Sequence[BranchRound], attackers: Set[int], told: int | None
) -> Iterator[str]:
    if told is not None and (over := sum(len(attackers & {*b.sampled}) > told for b in rounds)):
        yield f"In {over} of {len(rounds)} rounds, more than the {told} expected clients attacked."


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
        and trains_head_only(scenario, plan.pretrainer.initial)
        and scenario.model.resolved_weights == "none"
    ):
        return ["The frozen backbone is random: pretrain.epochs is 0 and no weights were given."]
    model = plan.pretrainer.initial
    if not scenario.pretrain.epochs and model.backbone.standardiser and not model.trained_head:
        return [
            "With pretrain.epochs=0 no public data scales the embeddings, so the new head may "
            "need another clients.learning_rate."
        ]
    return []


def _hardware(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return {"device": name, "precision": str(fast_dtype(device)).removeprefix("torch.")}
