"""Tests pairing by name in arbitrary directories, and the errors for ambiguous names."""

import re
import shlex

import numpy as np
import pytest

from rlseg.data.sources.mask_files import MaskFiles
from rlseg.utils.errors import UserError
from tests.data.directories import (
    HEIGHT,
    WIDTH,
    assert_dataset_labels,
    generate_scene,
    load_dataset,
    write_scenes,
)
from tests.helpers import call_command, save_image

BINARY_VALUES = (0, 255)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Rohdaten/img{n:03}.png", "Ergebnis/seg{n}.png"),
        ("{n}.jpg", "{n}.png"),
        ("a/{n}.jpg", "b/{n}.jpg.png"),
        ("{n}_sat.jpg", "{n}_m.png"),
        ("1{n}_0.png", "1{n}_1.png"),
        ("p{n}/scan.png", "p{n}/outline.png"),
        ("Tile {n}/images/part.jpg", "Tile {n}/masks/part.png"),
        ("0{n}/t000.tif", "0{n}_GT/SEG/man_seg000.tif"),
        ("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png"),
        ("image_2/um_{n}_7.png", "gt_image_2/um_road_{n}_7.png"),
        ("Task1-2_Input/ISIC_{n}.jpg", "Task1_GroundTruth/ISIC_{n}_segmentation.png"),
        ("test/crack/{n}.png", "ground_truth/crack/{n}_mask.png"),
    ],
)
def test_masks_are_paired_by_name(tmp_path, image, mask):
    expected = write_scenes(tmp_path, range(4), image, mask, BINARY_VALUES)
    save_image(tmp_path / "train/good/1.png", generate_scene(9)[0])
    assert_dataset_labels(tmp_path, expected)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}2017/{{n}}.png", "masks/{}2017/{{n}}.png"),
        ("x_{}/{{n}}.png", "y_{}/{{n}}.png"),
        ("training_data/{}/Urban/a/{{n}}.png", "training_data/{}/Urban/b/{{n}}.png"),
        ("{}_{{n}}.bmp", "{}_{{n}}_anno.bmp"),
    ],
)
def test_splits_are_parsed_from_longer_names(tmp_path, image, mask):
    expected = {
        split: write_scenes(tmp_path, seeds, image.format(split), mask.format(split))
        for split, seeds in (("train", range(3)), ("val", range(3, 5)))
    }
    splits = load_dataset(tmp_path).splits
    assert {split: [pair.image for pair in splits[split]] for split in splits} == {
        split: list(images) for split, images in expected.items()
    }


def test_name_lists_may_name_directories(tmp_path):
    for clip in ("bear", "train", "bus"):
        write_scenes(tmp_path, range(2), f"frames/{clip}/{{n}}.jpg", f"truth/{clip}/{{n}}.png")
    (tmp_path / "val.txt").write_text("bus\n")
    splits = load_dataset(tmp_path).splits
    assert [pair.image.parent.name for pair in splits["val"]] == ["bus"] * 2
    assert len(splits["train"]) == 4


def write_layers(root, pattern, names):
    expected = {}
    for seed in range(4):
        image, labels = generate_scene(seed, 3)
        labels[labels == 2] = 2 * (seed != 1)
        expected[save_image(root / f"photos/{seed}.png", image)] = labels
        for index, name in enumerate(names, 1):
            if (labels == index).any():
                save_image(root / pattern.format(n=seed, name=name), (labels == index) * 255)
    return expected


@pytest.mark.parametrize("pattern", ["gt/{name}/{n}.png", "gt/{n}_{name}.png", "gt/{n}/{name}.png"])
def test_per_class_masks_are_combined(tmp_path, pattern):
    dataset = assert_dataset_labels(tmp_path, write_layers(tmp_path, pattern, ["road", "roof"]))
    assert dataset.classes.names == ["background", "road", "roof"]


@pytest.mark.parametrize(
    ("pattern", "names"), [("photos/{n}_mask{name}.png", ["", "_1"]), ("gt/{n}/{name}.png", "01")]
)
def test_per_object_masks_are_combined(tmp_path, pattern, names):
    expected = write_layers(tmp_path, pattern, names)
    assert_dataset_labels(tmp_path, {image: labels > 0 for image, labels in expected.items()})


def test_objects_with_random_names_are_one_class(tmp_path):
    expected = {}
    rng = np.random.default_rng(0)
    for seed in range(6):
        image, labels = generate_scene(seed, 3)
        expected[save_image(tmp_path / f"case{seed}/images/case{seed}.png", image)] = labels > 0
        for index in (1, 2):
            name = "".join(rng.choice(list("ghijkmnpq"), 8))
            save_image(tmp_path / f"case{seed}/masks/{name}.png", (labels == index) * 255)
    assert_dataset_labels(tmp_path, expected)


def test_ambiguous_numbered_masks_require_layers_setting(tmp_path):
    expected = write_layers(tmp_path, "gt/{n}_{name}.png", "47")
    with pytest.raises(UserError, match=r"MaskFiles\.layers"):
        load_dataset(tmp_path)
    assert_dataset_labels(tmp_path, expected, sources=[MaskFiles(layers="classes")])


def test_field_of_view_masks_and_instance_maps_are_skipped(tmp_path):
    expected = write_scenes(
        tmp_path, range(4), "images/{n}_eye.tif", "1st_manual/{n}_manual1.gif", BINARY_VALUES
    )
    for seed, labels in enumerate(expected.values()):
        save_image(
            tmp_path / f"mask/{seed}_eye_mask.gif", np.pad(np.full((HEIGHT - 2, WIDTH - 2), 255), 1)
        )
        save_image(tmp_path / f"instances/{seed}.png", labels * 7)
    assert_dataset_labels(tmp_path, expected)


@pytest.mark.parametrize(
    ("image", "mask"), [("images/{n}.png", "second/{n}.png"), ("later/{n}.png", "first/{n}.png")]
)
def test_pairing_error_suggests_a_working_command(tmp_path, image, mask):
    root = tmp_path / "data"
    write_scenes(root, range(4), image.replace("later", "before"), "first/{n}.png")
    write_scenes(root, range(4), image, mask)
    with pytest.raises(UserError) as error:
        load_dataset(root)
    *_, flags = re.findall(r"python -m rlseg\.check_data (.*)$", str(error.value))
    assert (
        call_command("check_data", *shlex.split(flags), "--output", tmp_path / "report.json") == 0
    )


def test_unpaired_images_are_counted_and_too_many_are_rejected(tmp_path):
    expected = write_scenes(tmp_path, range(3))
    save_image(tmp_path / "images/3.png", generate_scene(3)[0])
    (tmp_path / "images/4.dcm").write_bytes(b"DICM")
    description = assert_dataset_labels(tmp_path, expected).description
    assert "1 in images" in description
    assert "1 .dcm" in description
    for seed in range(5, 12):
        save_image(tmp_path / f"images/{seed}.png", generate_scene(seed)[0])
    with pytest.raises(UserError, match="Only 3 of 11 images"):
        load_dataset(tmp_path)
    assert_dataset_labels(tmp_path, expected, images="images/*", masks="masks")


def test_unmatched_names_are_never_paired_by_order(tmp_path):
    write_scenes(tmp_path, range(4), "images/DSC_50{n}.png", "export/task-{n}-annotation-{n}.png")
    with pytest.raises(UserError, match=r"4 probable masks: export/task-\*\.png"):
        load_dataset(tmp_path)
    with pytest.raises(UserError, match=r"train\.txt"):
        load_dataset(tmp_path, images="images/*", masks="export/*")


def test_mask_without_image_is_not_paired_with_another(tmp_path):
    write_scenes(tmp_path, range(1, 7), "images/1_{n}.png", "masks/1_{n}_mask.png")
    (tmp_path / "images/1_4.png").unlink()
    with pytest.raises(UserError, match=r"1_4_mask\.png has no image"):
        load_dataset(tmp_path)
