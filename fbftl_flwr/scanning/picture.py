"""A picture of recovered triggers."""

from collections.abc import Sequence

import torch

from fbftl_flwr.evaluation.gallery import draw_rows
from fbftl_flwr.images.samples import to_uint8
from fbftl_flwr.scanning.examination import Examination


def draw_triggers(examination: Examination, labels: Sequence[int]) -> bytes:
    """A column for each of these classes, as a PNG."""
    triggers = examination.triggers
    masks, patterns = triggers.masks[list(labels)], triggers.patterns[list(labels)]
    images = [examination.victims[label][:1].pixels(masks.device) for label in labels]
    rows = {
        "Mask": masks,
        "Trigger": torch.lerp(torch.full_like(patterns, 0.5), patterns, masks),
        "Original": torch.cat(images),
        "Triggered": torch.cat(list(map(triggers.apply, images, labels))),
    }
    return draw_rows(
        {title: to_uint8(row).cpu().expand(-1, 3, -1, -1) for title, row in rows.items()}
    )
