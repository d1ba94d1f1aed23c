"""A picture of originals, heat maps and triggers."""

import io

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from fbftl_flwr.attacks.gradcam import grad_cam
from fbftl_flwr.evaluation.triggered import TriggeredTestSet
from fbftl_flwr.images.samples import to_uint8

COLUMNS, TILE, GAP, MARGIN = 8, 96, 4, 84
# Dark purple through red to yellow, which keeps its order in grey and for colour-blind readers.
HEAT_COLOURS = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])


def draw_gallery(triggered_set: TriggeredTestSet, deployed: nn.Module) -> bytes:
    """The first triggered test images, whether or not the attack succeeded on them, as a PNG."""
    shown, reference = triggered_set.originals[:COLUMNS], triggered_set.learner.reference
    heat = triggered_set.triggered.notes.get("heat")
    if heat is None:
        pixels, labels = shown.pixels(reference.device), shown.labels.to(reference.device)
        heat = to_uint8(grad_cam(reference.fast, pixels, labels)[0]).cpu()
    originals = shown.images.expand(-1, 3, -1, -1)
    rows = {
        "Original": originals,
        "Grad-CAM": (0.3 * originals + 0.7 * _coloured(heat[:COLUMNS])).to(torch.uint8),
        "Triggered": triggered_set.triggered.images[:COLUMNS].expand(-1, 3, -1, -1),
    }
    if cleaned := getattr(deployed, "cleaned", None):
        seen = cleaned(triggered_set.samples[:COLUMNS].pixels(reference.device))
        rows["Erased"] = to_uint8(seen).cpu().expand(-1, 3, -1, -1)
    return draw_rows(rows)


def draw_rows(rows: dict[str, Tensor]) -> bytes:
    """Titled rows of 8-bit colour images, as a PNG."""
    step, columns = TILE + GAP, max(map(len, rows.values()))
    sheet = Image.new("RGB", (MARGIN + step * columns, step * len(rows) + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, (title, images) in enumerate(rows.items()):
        pen.text((6, GAP + row * step + TILE // 2 - 8), title, "black", font)
        for column, image in enumerate(images):
            tile = Image.fromarray(image.permute(1, 2, 0).contiguous().numpy())
            sharp = Image.Resampling.NEAREST if tile.width <= TILE else Image.Resampling.BILINEAR
            sheet.paste(
                tile.resize((TILE, TILE), sharp), (MARGIN + column * step, GAP + row * step)
            )
    encoded = io.BytesIO()
    sheet.save(encoded, "PNG")
    return encoded.getvalue()


def _coloured(heat: Tensor) -> Tensor:
    stops = np.linspace(0, 255, len(HEAT_COLOURS))
    channels = [np.interp(heat[:, 0].numpy(), stops, colour) for colour in HEAT_COLOURS.T]
    return torch.from_numpy(np.stack(channels, axis=1))
