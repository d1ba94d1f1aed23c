"""The bounds that vetoes give, checked against every success that was measured."""

import statistics
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.deployment import Deployment
from fbftl_flwr.defenses.veto import Vetoed
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.evaluation.predictor import Predictor
from fbftl_flwr.evaluation.rates import share_of, wilson
from fbftl_flwr.evaluation.scorer import Scorer, Scores
from fbftl_flwr.images.squares import square_sums
from fbftl_flwr.runtime.compute import chunk_size, threads
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.store.patch_proof import PatchProof
from fbftl_flwr.store.rate import Rate


def prove_patches(
    scorer: Scorer, classes: Sequence[str], twin_model: Arrays, twin: Scores, *others: Scores
) -> PatchProof | None:
    """None without vetoes. `others` are the scores of the run's other models."""
    vetoed, test, learner = scorer.predictor.untrained, scorer.test, scorer.learner
    if not isinstance(vetoed, Vetoed):
        return None
    exposed = vetoed.exposed_classes(scorer.predictor.vetoes(test)).cpu()
    bounds = {
        name: share_of(exposed[victims, label])
        for label, name in enumerate(classes)
        if (victims := test.labels != label).any()
    }
    worst = max(bounds, key=lambda name: bounds[name].rate)
    success_bound, within_patch, mask_bound = _target_bounds(scorer, vetoed, [twin, *others])
    (unvetoed,) = Predictor(learner, Deployment()).predict(twin_model, test)
    without, model = share_of(unvetoed == test.labels), learner.model(twin_model)
    pixels = test[: chunk_size(test.shape, at_32_pixels=16)].pixels(model.device)
    return PatchProof(
        size=vetoed.size,
        side=vetoed.side,
        views=len(vetoed.views.holes),
        success_bound=success_bound,
        within_patch=within_patch,
        mask_bound=mask_bound,
        worst_target=worst,
        worst_bound=bounds[worst],
        mean_bound=wilson(statistics.fmean(b.rate for b in bounds.values()) * len(test), len(test)),
        accuracy_without=without,
        accuracy_cost=without.rate - twin.accuracy.rate,
        refused=share_of(twin.test == len(classes)),
        seconds=_seconds(Vetoed(model, vetoed.views, vetoed.size), pixels),
        seconds_without=_seconds(model, pixels),
    )


def overspending(proof: PatchProof | None, budget: float) -> Iterator[str]:
    if proof and proof.accuracy_cost > budget:
        yield (
            f"The vetoes cost {100 * proof.accuracy_cost:.1f} points of accuracy, more than the "
            f"{100 * budget:.1f} of defense.veto_cost. They were calibrated on the pre-trained "
            "model and on public images, which may be few, or easier than the test images."
        )


def _target_bounds(
    scorer: Scorer, vetoed: Vetoed, measured: Sequence[Scores]
) -> Sequence[Rate | None]:
    """Against any square; the share of triggers that fit in one; and against the real masks."""
    if (triggered_set := scorer.triggered_set) is None:
        return None, None, None
    target = triggered_set.backdoor.target
    vetoes = scorer.predictor.vetoes(triggered_set.originals)
    to_squares = vetoed.exposed_classes(vetoes)[:, target].cpu()
    to_masks, fits = torch.zeros_like(to_squares), torch.ones_like(to_squares)
    for images, masks in triggered_set.tries:
        own = vetoes[images][..., target]
        to_masks[images] |= vetoed.exposed_masks(own, masks.to(own.device)).cpu()
        most_in_a_square = square_sums(masks, vetoed.side).flatten(1).amax(dim=1)
        fits[images] &= most_in_a_square == masks.flatten(1).sum(dim=1)
    safe = ~to_masks | (fits & ~to_squares)
    for scores in measured:
        assert scores.triggered is not None
        if broken := int((safe & (scores.triggered == target)).sum()):
            raise RunError(
                f"The trigger worked on {broken} images where the vetoes prove that it cannot. "
                "That is a bug in fbftl, so this run has no result; please report it"
            )
    return share_of(to_squares), share_of(fits), share_of(to_masks)


def _seconds(module: nn.Module, pixels: Tensor) -> float:
    """For each image, in the best of three passes. Other programs' time on a CPU does not count."""
    clock, passes = time.thread_time if pixels.is_cpu else time.perf_counter, []
    with torch.no_grad(), threads(1):
        for _ in range(3):
            started = clock()
            module(pixels).cpu()
            passes.append(clock() - started)
    return min(passes) / len(pixels)
