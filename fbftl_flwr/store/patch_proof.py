"""What vetoes prove against patches, and what they cost."""

from fbftl_flwr.store.rate import Rate, Stored


class PatchProof(Stored):
    """Each bound holds on the images that it counts, whatever clients trained."""

    size: int  # At 32 pixels, as `defense.patch_size`.
    side: int  # In the images' own pixels.
    views: int
    # For the run's target, on the images that were triggered. All three are None with no trigger.
    success_bound: Rate | None  # Against any such square, anywhere.
    within_patch: Rate | None  # The images whose real triggers fit in such a square.
    mask_bound: Rate | None  # Against anything in the attack's real masks.
    # Against any such square, on all test images that are not of the target's class.
    worst_target: str
    worst_bound: Rate
    mean_bound: Rate
    # With no attackers, on the clean test images.
    accuracy_without: Rate
    accuracy_cost: float  # That, minus the accuracy with vetoes.
    refused: Rate
    # For one image, on one thread or the GPU.
    seconds: float
    seconds_without: float
