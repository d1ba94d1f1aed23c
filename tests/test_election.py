"""The vote's proofs against exhaustive search, and its module against them."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from torch import nn

from fbftl_flwr.aggregators.election import UNKNOWN, Election
from fbftl_flwr.defenses.voting_head import VotingHead
from fbftl_flwr.evaluation.vote_bounds import _clear_votes
from fbftl_flwr.models.transfer import mlp

CLASSES = 3


def winner(votes, casting, allowed):
    ranks = [(votes.count(c), c == casting, -c) for c in range(CLASSES) if allowed[c]]
    return -max(ranks)[2] if ranks else UNKNOWN


def reachable(votes, casting, allowed, hostile):
    """Every winner that so many voters, and the unknown ones, can bring about."""
    found = set()
    for chosen in combinations(range(len(votes)), hostile):
        free = [i in chosen or vote == UNKNOWN for i, vote in enumerate(votes)]
        options = [range(CLASSES) if own else [vote] for own, vote in zip(free, votes, strict=True)]
        castings = range(CLASSES) if casting == UNKNOWN else [casting]
        found |= {winner(cast, own, allowed) for cast in product(*options) for own in castings}
    return found


@pytest.mark.parametrize("voters", [3, 4, 5])
@pytest.mark.parametrize("casting", [None, UNKNOWN, 0, 1, 2])
def test_the_proofs_are_exactly_what_exhaustive_search_finds(voters, casting):
    ballots = {tuple(sorted(own)) for own in product(range(UNKNOWN, CLASSES), repeat=voters)}
    ballots = [own for own in sorted(ballots) if own.count(UNKNOWN) <= 1]
    cases = list(product(ballots, product([True, False], repeat=CLASSES)))
    votes, allowed = (np.array(column) for column in zip(*cases, strict=True))
    castings = None if casting is None else np.full(len(cases), casting)
    election = Election(votes, CLASSES, castings, allowed)
    for hostile in range(3):
        found = [reachable(own, casting, flags, hostile) for own, flags in cases]
        for label in range(CLASSES):
            assert election.can_win(label, hostile).tolist() == [label in own for own in found]
            safe = election.withstood(np.full(len(cases), label)) >= hostile
            assert safe.tolist() == [own == {label} for own in found]


def test_the_module_elects_the_same_winners_ties_included():
    """Head i reads the i-th block of its input, so inputs spell out every ballot."""
    ballots = np.array(list(product(range(CLASSES), repeat=5)))
    heads = [mlp([5 * CLASSES, CLASSES]).requires_grad_(False) for _ in range(5)]
    for head, block in zip(heads, torch.eye(5 * CLASSES).split(CLASSES), strict=True):
        head[0].weight.copy_(block), head[0].bias.zero_()
    module, inputs = (
        VotingHead(heads[:4], heads[4], CLASSES),
        torch.eye(CLASSES)[ballots].flatten(1),
    )
    expected = [winner(list(own[:4]), own[4], [True] * CLASSES) for own in ballots]
    assert module(inputs).argmax(dim=1).tolist() == expected
    assert Election(ballots[:, :4], CLASSES, ballots[:, 4]).winners.tolist() == expected
    assert torch.equal(module(inputs.clone().requires_grad_()), module(inputs))


@pytest.mark.parametrize("widths", [[6, CLASSES], [6, 5, CLASSES]])
@pytest.mark.parametrize("rubbish", [float("nan"), float("inf"), 1e30])
def test_a_head_of_rubbish_is_one_vote(widths, rubbish):
    torch.manual_seed(0)
    heads, inputs = [mlp(widths).requires_grad_(False) for _ in range(5)], torch.randn(50, 6)
    heads[0][-1].bias[1] = rubbish
    honest = sum(nn.functional.one_hot(head(inputs).argmax(1), CLASSES) for head in heads[1:4])
    added = (
        VotingHead(heads[:4], heads[4], CLASSES)(inputs.requires_grad_()) + 0.25
    ).floor() - honest
    assert added.min() == 0
    assert added.sum(dim=1).eq(1).all()


def test_gradients_lead_through_the_vote_past_a_head_of_any_scale():
    torch.manual_seed(0)
    heads = [mlp([20, CLASSES]).requires_grad_(False) for _ in range(6)]
    heads[0][0].weight.mul_(1e9)
    module, inputs = VotingHead(heads[:5], heads[5], CLASSES), torch.randn(40, 20)
    assert (module(inputs).argmax(dim=1) == 0).float().mean() < 0.6
    for _ in range(20):
        loss = nn.functional.cross_entropy(module(inputs.requires_grad_()), torch.zeros(40).long())
        inputs = inputs.detach() - 0.1 * torch.autograd.grad(loss, inputs)[0].sign()
    assert (module(inputs).argmax(dim=1) == 0).all()


def test_a_vote_that_rounding_could_turn_is_not_relied_on():
    logits = torch.tensor([[[5, 5 + 1e-6, 0], [0, 0, 0], [0, torch.nan, 1], [5, 5.01, 0]]])
    assert _clear_votes(logits).tolist() == [[UNKNOWN, UNKNOWN, UNKNOWN, 1]]
