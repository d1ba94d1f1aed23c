"""Images of more than 8 bits."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.images import contents, expected

from fbftl_flwr import InputError
from fbftl_flwr.data.sources import load_dataset

GREY = np.random.default_rng(0).integers(0, 256, (6, 32, 32), dtype=np.uint8)
GREY[0] //= 4  # A dark image must stay darker than the others.
WIDE, LABELS = GREY.astype(np.int32), list("ababab")


def load(images, form):
    if form == "npz":
        np.savez("d.npz", x=images, y=LABELS)
        return load_dataset("d.npz")
    for number, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        Path("d", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"d/{label}/{number}.{form}")
    return load_dataset("d")


@pytest.mark.parametrize(
    ("images", "forms", "warning"),
    [
        (WIDE.astype(np.uint16), "png tiff npz", None),
        ((WIDE * 257).astype(np.uint16), "png tiff npz", None),
        ((WIDE << 4).astype(np.uint16), "png tiff npz", "12-bit"),
        (((WIDE << 4) + 31744).astype(np.uint16), "png", "31744 as black"),
        (WIDE << 12, "tiff npz", "20-bit"),
        (((WIDE << 4) - 1024).astype(np.int16), "npz", "-1024 as black"),
        (GREY / np.float32(255), "tiff npz", None),
        (GREY / np.float32(255 * 16), "tiff npz", "1/16 was read as white"),
    ],
)
def test_one_scale_serves_the_whole_data_set(images, forms, warning):
    for form in forms.split():
        dataset = load(images, form)
        assert contents(dataset) == expected(GREY, LABELS, [False] * 6)
        assert [warning in text for text in dataset.warnings] == ([True] if warning else [])
        for path in Path().glob("d/*/*"):
            path.unlink()


def test_a_hot_pixel_may_not_blank_the_other_images():
    images = (WIDE << 2).astype(np.uint16)
    images[0, 0, 0] = 65535
    with pytest.raises(InputError, match="clip the outlying values"):
        load(images, "png")


@pytest.mark.parametrize("shift", [4, 8])
def test_sixteen_bit_colour_is_read_only_if_it_uses_its_range(shift):
    Path("d/a").mkdir(parents=True)
    values = np.dstack(WIDE[1:4] << shift).astype(">u2")
    Path("d/a/1.ppm").write_bytes(b"P6 32 32 65535 " + values.tobytes())
    if shift == 8:
        assert load_dataset("d").samples.images.max() > 250
    else:
        with pytest.raises(InputError, match="16-bit colour"):
            load_dataset("d")
