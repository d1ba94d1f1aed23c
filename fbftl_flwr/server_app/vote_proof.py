"""From the twin's heads to what no hostile clients can do, checked against what they did."""

from typing import NamedTuple

from fbftl_flwr.aggregators.election import unpack
from fbftl_flwr.defenses.voting_head import VotingHead
from fbftl_flwr.disk.hashing import digest_arrays, under
from fbftl_flwr.evaluation.rates import share_of
from fbftl_flwr.evaluation.vote_bounds import Bounds, passes_on_the_vote
from fbftl_flwr.runtime.errors import RunError, brief
from fbftl_flwr.server_app.grouped import GroupedFederation, listed
from fbftl_flwr.server_app.rounds import Rounds
from fbftl_flwr.store.vote_proof import ClientBounds, ClientsProof

NO_PROOF = "The heads vote, but nothing is proven against hostile clients"


class Proving(NamedTuple):
    proof: ClientsProof | None = None
    warnings: tuple[str, ...] = ()


def prove_clients(rounds: Rounds) -> Proving:
    federation, scorer = rounds.federation, rounds.scorer
    if not isinstance(federation, GroupedFederation):
        return Proving()
    if reason := _obstacle(rounds):
        return Proving(warnings=(f"{NO_PROOF}: {reason}.",))
    head = scorer.learner.model(under("model", rounds.twin)).head
    assert isinstance(head, VotingHead)
    failed = _failed_groups(rounds, federation)
    bounds = Bounds(scorer, head, failed)
    attackers = max(rounds.scenario.hostile_clients, len(federation.roster.attackers))
    _check(rounds, bounds, attackers)

    def against(hostile: int) -> ClientBounds:
        success = share_of(bounds.may_succeed(hostile)) if scorer.triggered_set else None
        accuracy = share_of(bounds.surely_right(hostile))
        return ClientBounds(attackers=hostile, accuracy=accuracy, success_bound=success)

    retried = scorer.triggered_set is not None and scorer.triggered_set.backdoor.knows_defences
    proof = ClientsProof(
        **dict(against(attackers)),
        groups=head.voters,
        failed_groups=failed,
        adapted_triggers=retried or rounds.shared_patch is not None,
        curve=[against(hostile) for hostile in range(head.voters // 2 + 2)],
    )
    return Proving(proof)


def _obstacle(rounds: Rounds) -> str | None:
    if unbound := sorted({*listed(rounds.twin, "unbound"), *listed(rounds.attacked, "unbound")}):
        return (
            f"no credential bound a client to partition {brief(', '.join(map(str, unbound)), 40)}, "
            "so one client could have chosen its group or held several. Use `fbftl server`, and "
            "give each client its own token from `fbftl token --partition`"
        )
    if not passes_on_the_vote(rounds.scorer.predictor):
        return "this defense.inference may change what the heads see, or how their votes count"
    return None


def _failed_groups(rounds: Rounds, federation: GroupedFederation) -> list[int]:
    """Those without a known attacker that sent nothing usable, or whose head is not the twin's, as
    when a client missed a round in only one of the two federations."""
    twin, attacked = (
        list(map(digest_arrays, unpack(under("model", state))))
        for state in (rounds.twin, rounds.attacked)
    )
    failed = {group for group, digest in enumerate(twin) if digest != attacked[group]}
    failed |= {*listed(rounds.twin, "failed"), *listed(rounds.attacked, "failed")}
    return sorted(failed - {federation.groups.group_of[own] for own in federation.roster.attackers})


def _check(rounds: Rounds, bounds: Bounds, attackers: int) -> None:
    """Image by image, which is stricter than comparing the rates."""
    scorer = rounds.scorer
    for state in (rounds.attacked, rounds.twin):
        scores = rounds.final_scores(state)
        wrong = (scores.test != scorer.test.labels).numpy()
        broken = int((wrong & bounds.surely_right(attackers)).sum())
        if scorer.triggered_set is not None and scores.triggered is not None:
            hits = (scores.triggered == scorer.triggered_set.backdoor.target).numpy()
            broken += int((hits & ~bounds.may_succeed(attackers)).sum())
        if broken:
            raise RunError(
                f"The vote's proof is wrong: on {broken} images, the model gave an answer that was "
                f"proven impossible for {attackers} hostile clients. This is a bug in fbftl-flwr "
                "or in a plug-in; no result was written"
            )
