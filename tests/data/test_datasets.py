"""Layouts, list files, the built-in data sets, and check_data."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import rlseg.configurables  # noqa: F401
from rlseg.configuration.loading import configure
from rlseg.data.data_source import DataSource
from rlseg.data.label_values import IGNORED
from rlseg.data.pairs import Pair
from rlseg.data.sources.pairing.pair_lists import read_pair_list
from rlseg.utils.errors import UserError
from rlseg.visualization.drawing import draw_native_mask
from tests.helpers import call_command, save_image, write_pairs


def load_split_stems(root, **settings):
    dataset = DataSource(str(root), **settings).load()
    dataset.validate_splits("train", "val")
    return [[pair.image.stem for pair in dataset.splits[split]] for split in ("train", "val")]


@pytest.mark.parametrize(
    ("images", "masks", "mask_name", "val"),
    [
        ("images/{}", "masks/{}", "{}.png", "val"),
        ("Images/{}", "Annotations/{}", "{}.PNG", "validation"),
        ("{}/images", "{}/labels", "{}_mask.png", "valid"),
        ("{}", "{}", "{}_mask.png", "valid"),
        ("{}", "{}annot", "{}.png", "val"),
        ("unzipped/images/{}/city", "unzipped/masks/{}/city", "{}.png", "val"),
    ],
)
def test_common_layouts_are_detected(tmp_path, images, masks, mask_name, val):
    for seed, split in enumerate(("train", val)):
        write_pairs(
            tmp_path / images.format(split), tmp_path / masks.format(split), 2, seed, mask_name
        )
        (tmp_path / images.format(split) / "._0_0.png").write_bytes(b"left by macOS")
    assert load_split_stems(tmp_path) == [["0_0", "0_1"], ["1_0", "1_1"]]


@pytest.mark.parametrize("train_list", [{"train": "0_0\r\n0_2\r\n"}, {"trainval": "0_0\n0_1\n0_2"}])
def test_voc_lists_define_the_splits(tmp_path, train_list):
    write_pairs(tmp_path / "JPEGImages", tmp_path / "SegmentationClass", 4)
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in (train_list | {"val": "0_1"}).items():
        (tmp_path / f"ImageSets/Segmentation/{name}.txt").write_bytes(text.encode("utf-16"))
    assert load_split_stems(tmp_path) == [["0_0", "0_2"], ["0_1"]]


def test_validation_images_without_masks_are_reported(data, tmp_path):
    shutil.rmtree(shutil.copytree(data, tmp_path / "data") / "masks/val")
    description = DataSource(str(tmp_path / "data")).load().description
    assert "5 unpaired image files are skipped: 5 in images/val" in description


def test_a_validation_list_excludes_its_images_from_training(tmp_path):
    write_pairs(tmp_path / "images", tmp_path / "masks", 3)
    (tmp_path / "mine.txt").write_text("images/0_1.png masks/0_1.png")
    assert load_split_stems(tmp_path, val_list="mine.txt") == [["0_0", "0_2"], ["0_1"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    [
        "my images/é 1.jpg masks/é 1.png",
        "/my images/é 1.jpg\t/masks/é 1.png",
        "/SegNet/CamVid/my images/é 1.jpg /SegNet/CamVid/masks/é 1.png ",
        r'"D:\data\my images\é 1.jpg" "D:\data\masks\é 1.png"',
        "D:/data/my images/é 1.jpg,D:/data/masks/é 1.png",
    ],
)
def test_list_files_accept_common_separators_prefixes_and_encodings(tmp_path, line, encoding):
    for directory in ("my images", "masks"):
        (tmp_path / directory).mkdir()
    (tmp_path / "list.txt").write_bytes(f"# pairs\r\n{line}\r\n\r\n".encode(encoding))
    expected = tmp_path / "my images/é 1.jpg", tmp_path / "masks/é 1.png"
    assert read_pair_list(tmp_path / "list.txt", [tmp_path]) == [Pair(*expected)]


def test_an_invalid_list_line_is_reported_by_number(tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg a.png\nb.jpg\n")
    with pytest.raises(UserError, match=r"list\.txt, line 2"):
        read_pair_list(tmp_path / "list.txt", [tmp_path])


CITYSCAPES = "leftImg8bit/{}/ulm/ulm_1_leftImg8bit.png", "gtFine/{}/ulm/ulm_1_gtFine_labelIds.png"


@pytest.mark.parametrize(
    ("name", "files", "values", "expected", "invalid_value"),
    [
        ("ade20k", ("images/{}/a.jpg", "annotations/{}/a.png"), [0, 1, 150], ["wall", "flag"], 255),
        ("cityscapes", CITYSCAPES, [9, 7, 33], ["road", "bicycle"], 255),
        ("camvid", ("{}/a.png", "{}annot/a.png"), [11, 0, 10], ["sky", "bicyclist"], 12),
        (
            "pascal_context",
            ("JPEGImages/{}.jpg", "SegmentationClassContext/{}.png"),
            [255, 0, 59],
            ["background", "wood"],
            60,
        ),
    ],
)
def test_each_builtin_data_set_maps_its_mask_values(
    tmp_path, name, files, values, expected, invalid_value
):
    (tmp_path / "ImageSets/SegmentationContext").mkdir(parents=True)
    for split in ("train", "val"):
        save_image(tmp_path / files[0].format(split), np.zeros((1, 3, 3)))
        mask = save_image(tmp_path / files[1].format(split), [values])
        save_image(tmp_path / f"gtFine/{split}/ulm/ulm_1_gtFine_color.png", np.zeros((1, 3, 3)))
        (tmp_path / f"ImageSets/SegmentationContext/{split}.txt").write_text(split)
    configure([f"{name}.gin"], DATA_DIR=str(tmp_path))
    dataset = DataSource().load()
    dataset.validate_splits("train", "val")
    classes = dataset.classes
    labels = classes.read_labels(mask)
    assert labels.tolist() == [[IGNORED, 0, len(classes) - 1]]
    assert [classes.names[0], classes.names[-1]] == expected
    assert np.asarray(draw_native_mask(labels[:, 1:], classes)).tolist() == [values[1:]]
    save_image(mask, [[invalid_value] * 3])
    with pytest.raises(UserError, match=f"holds {invalid_value} "):
        DataSource().load().validate_splits("val")


def run_check_data(root, output):
    return call_command(
        "check_data", "--gin_file", "custom.gin", "--data_dir", root, "--output", output
    )


def test_check_data_counts_pixels_without_modifying_the_data(data, tmp_path):
    initial_paths = sorted(data.rglob("*"))
    assert run_check_data(data, tmp_path / "report.json") == 0
    report = json.loads((tmp_path / "report.json").read_bytes())
    masks = np.concatenate([np.ravel(Image.open(path)) for path in (data / "masks/val").iterdir()])
    assert report["val"]["images"] == 5
    assert report["val"]["class_pixels"] == np.bincount(masks)[:3].tolist()
    assert report["val"]["ignored_pixels"] == (masks == 255).sum()
    assert report["train"]["problems"] == report["val"]["warnings"] == []
    assert np.ptp(Image.open(tmp_path / "report_samples.png")) > 100
    assert sorted(data.rglob("*")) == initial_paths


def test_check_data_reports_every_problem(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data")
    (root / "classes.txt").write_text("a\nb\nc\nunused")
    for subdirectory in ("images", "masks"):
        shutil.copy(root / subdirectory / "train/0_5.png", root / subdirectory / "val/copy.png")
    (root / "masks/train/0_0.png").unlink()
    (root / "images/train/0_1.png").unlink()
    (root / "images/train/0_2.png").write_bytes((data / "images/train/0_2.png").read_bytes()[:200])
    save_image(root / "masks/train/0_3.png", np.zeros((5, 5)))
    with pytest.raises(UserError, match="3 problems"):
        run_check_data(root, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert all(f"0_{n}.png" in text for n, text in enumerate(report["train"]["problems"], 1))
    assert report["val"]["missing_classes"] == ["unused"]
    assert [report[split]["images"] for split in ("train", "val")] == [9, 6]  # without 0_5.png
