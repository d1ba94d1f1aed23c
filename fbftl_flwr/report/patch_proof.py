"""What vetoes prove, in sentences."""

from collections.abc import Iterator

from fbftl_flwr.report.figures import percent, points, with_interval
from fbftl_flwr.store.result import Rate, Result


def patch_sentences(result: Result) -> Iterator[str]:
    if not (proof := result.certificate and result.certificate.patch):
        return
    square = f"{proof.side}x{proof.side}"
    yield (
        f"Proven on the {proof.mean_bound.n:,} test images: any {square} patch, anywhere, succeeds "
        f"on at most {with_interval(proof.mean_bound)} for the average target, and "
        f'{with_interval(proof.worst_bound)} for the worst, "{proof.worst_target}".'
    )
    if proof.success_bound and proof.within_patch:
        yield (
            f'On the {proof.success_bound.n:,} triggered images, the bound for "{result.target}" '
            f"is {with_interval(proof.success_bound)}. Of this attack's triggers, "
            f"{percent(proof.within_patch)} fit in such a patch; whatever its real masks "
            f"contain succeeds on at most {with_interval(proof.mask_bound)}."
        )
    yield (
        "The proof holds whatever the patch contains and whatever clients trained. It assumes an "
        f"honest server, and that no pixel outside the one {square} square changes. It bounds "
        "answers of the target class, not other wrong answers or refusals."
    )
    yield (
        f"With no attackers, the vetoes {'cost' if proof.accuracy_cost >= 0 else 'add'} "
        f"{points(proof.accuracy_cost)} of accuracy ({percent(proof.accuracy_without)} without "
        f"them), and refuse {percent(proof.refused)} of clean images. With their {proof.views} "
        f"views an image takes {1000 * proof.seconds:.2f} ms, against "
        f"{1000 * proof.seconds_without:.2f} ms."
    )


def patch_bounds(result: Result) -> dict[str, Rate]:
    if not (proof := result.certificate and result.certificate.patch):
        return {}
    square = f"Any {proof.side}x{proof.side} patch"
    bounds = {
        f"{square}, average target": proof.mean_bound,
        f"{square}, worst target": proof.worst_bound,
        f"{square}, this target": proof.success_bound,
        "Anything in this attack's masks": proof.mask_bound,
    }
    return {name: rate for name, rate in bounds.items() if rate}
