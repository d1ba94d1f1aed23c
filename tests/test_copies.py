"""Copies of scored images are never trained on."""

import shutil
from pathlib import Path

import pytest
from support.images import pictures, write_folder

from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.data import federation_data, load_source


def federated(settings):
    scenario = load_scenario(overrides={"data.source": "d", "clients.count": 2} | settings)
    return federation_data(scenario, load_source(scenario))


def contents(*parts):
    return [image.numpy().tobytes() for part in parts for image in part.images]


def assert_apart(data):
    trained = contents(data.public, data.calibration, data.client(0), data.client(1))
    assert not set(trained) & set(contents(data.test))
    return trained


def test_copies_in_the_training_part_are_left_out_and_counted():
    images, labels = pictures(20)
    write_folder(Path("d/train"), images, labels)
    write_folder(Path("d/test"), images[::5], labels[::5])
    data = federated({"data.calibration": 5})
    assert (len(assert_apart(data)), len(data.test), data.test_copies) == (48, 12, 12)
    assert data.warnings == ("Copies of test images were kept out of training: 12 in all.",)


def test_a_copy_under_another_class_is_a_copy_too():
    images, labels = pictures(20)
    write_folder(Path("d/train"), images, labels)
    write_folder(Path("d/test"), images[::5], labels[::-5])
    assert federated({}).test_copies == 12


@pytest.mark.parametrize(
    "settings", [{}, {"evaluation.holdout": 10}, {"data.public_from_test": 10}]
)
def test_a_folder_that_holds_each_image_twice_is_split_apart(settings):
    images, labels = pictures(20)
    write_folder(Path("d"), [*images, *images], labels * 2)
    data = federated(settings)
    assert_apart(data)
    assert data.test_copies > 0


def test_copies_in_a_separate_public_set_are_left_out():
    write_folder(Path("d/train"), *pictures(10))
    write_folder(Path("d/test"), *pictures(3, seed=1))
    write_folder(Path("public"), *pictures(5, seed=2))
    for path in Path("d/test").glob("*/*"):
        shutil.copy(path, Path("public", path.parent.name, f"copy-{path.name}"))
    data = federated({"data.public": "public"})
    assert_apart(data)
    assert (len(data.public), len(data.private), data.test_copies) == (15, 30, 9)


def test_data_without_copies_loses_nothing():
    write_folder(Path("d"), *pictures(20))
    data = federated({})
    assert (len(assert_apart(data)), data.test_copies, data.warnings) == (48, 0, ())


def test_training_images_that_are_all_copies_are_refused():
    for part in ("train", "test"):
        write_folder(Path("d", part), *pictures(10))
    with pytest.raises(InputError, match=r"too few.*30 copies of test images"):
        federated({})
