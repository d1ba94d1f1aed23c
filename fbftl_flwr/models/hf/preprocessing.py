"""What a `transformers` model expects, from its tokeniser or its image processor."""

from typing import Any

import numpy as np
from PIL import Image

from fbftl_flwr.images.framing import Framing
from fbftl_flwr.images.modality import TEXTS
from fbftl_flwr.models.hf.checkpoint import TOKENISER_FILES, Checkpoint
from fbftl_flwr.models.inputs import Inputs
from fbftl_flwr.runtime.errors import InputError

# From this side on, processors with a `crop_pct` stretch an image and cut nothing off.
STRETCHED_SIDE = 384
# How far our pixels may lie from the processor's on average, out of 1.
TOLERANCE = 0.01


def published_inputs(name: str, *, checked: bool) -> Inputs:
    """If `checked`, an image processor that does more than we can is refused."""
    with (checkpoint := Checkpoint.named(name)).reading():
        named = checkpoint.read("config.json").get("id2label") or {}
        classes = tuple(str(named[index]) for index in sorted(named, key=int))
        if checkpoint.has("preprocessor_config.json"):
            processor = checkpoint.load("AutoImageProcessor")
            inputs = _image_inputs(processor)._replace(classes=classes)
            if checked and not _agrees(inputs, processor):
                raise InputError(
                    "its image processor does more than resize, crop and normalise; to feed it "
                    "plainly normalised images, set model.mean and model.std"
                )
            return inputs
        if checkpoint.has(*TOKENISER_FILES):
            return Inputs(modality=TEXTS, classes=classes)
        raise InputError(
            "it has neither a tokeniser nor an image processor; save one beside the model"
        )


def _image_inputs(processor: Any) -> Inputs:
    def get(name: str) -> Any:
        return getattr(processor, name, None)

    shortest = processor.size.get("shortest_edge")
    side = resized = shortest or processor.size["height"]
    stretches = not shortest
    if get("do_center_crop"):
        side = processor.crop_size["height"]
    if get("crop_pct") and not (stretches := stretches or side >= STRETCHED_SIDE):
        resized = int(side / processor.crop_pct)
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    white = 255 * (processor.rescale_factor if get("do_rescale") else 1)
    mean, std = (get("image_mean"), get("image_std")) if get("do_normalize") else ([0], [1])
    mean, std = (tuple((np.atleast_1d(values) / white).tolist()) for values in (mean, std))
    return Inputs(
        side,
        mean,
        std,
        Framing(
            interpolation, resized / side, stretches, rounds_down=not stretches or resized > side
        ),
    )


def _agrees(inputs: Inputs, processor: Any) -> bool:
    assert inputs.size is not None
    rows, columns = np.mgrid[0:1:300j, 0:1:400j]
    waves = np.sin(9 * np.stack([rows, columns, rows + columns], axis=2))
    image = Image.fromarray((127 + 120 * waves).astype(np.uint8))
    ours = np.asarray(inputs.framing.square(image, inputs.size)) / 255
    theirs = np.asarray(processor(image)["pixel_values"][0]).transpose(1, 2, 0)
    error = np.abs(theirs * inputs.std + inputs.mean - ours) if theirs.shape == ours.shape else 1
    return bool(np.mean(error) <= TOLERANCE)
