"""Tests the files that predict writes, and that it overwrites no other file."""

import csv
import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import rlseg
from rlseg.outputs import measurements
from rlseg.outputs.batch import predict_files
from rlseg.outputs.names import InputImage, StemAllocator, find_inputs
from tests.helpers import (
    CLASS_COLOURS,
    call_command,
    make_gin_flags,
    read_file_contents,
    save_image,
)

LABELS = np.array([[0, 1, 0], [2, 0, 1]]).repeat(20, 0).repeat(20, 1)
IMAGE = CLASS_COLOURS[LABELS].astype(np.uint8)


@pytest.fixture(scope="module")
def segmenter(trained):
    return rlseg.load(trained, gin_params=["EVAL_ROLLOUT_STEPS=1", "Fit.long_side=64"])


def list_relative_paths(directory):
    return {path.relative_to(directory).as_posix() for path in read_file_contents(directory)}


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_results_mirror_directories_preserve_files_and_skip_invalid_images(
    segmenter, trained, tmp_path, caplog
):
    inputs = [tmp_path / name for name in ("a/x.png", "a/x.jpg", "b/x.png", "masks/a/own.png")]
    for index, path in enumerate([*inputs, tmp_path / "a/own.png"]):
        save_image(path, np.full((20 + index, 30, 3), 99))
    (tmp_path / "a/bad.jpg").write_bytes(b"not an image")
    before = read_file_contents(tmp_path)
    arguments = tmp_path, tmp_path / "gone.png"
    assert len(predict_files(segmenter, arguments, tmp_path)) == 2
    flags = "--output_dir", tmp_path, "--dataset_masks", *make_gin_flags("EVAL_ROLLOUT_STEPS=0")
    assert call_command("predict", "--run_dir", trained, *flags, *arguments) == 2
    assert "bad.jpg cannot be read" in caplog.text
    assert "gone.png is missing" in caplog.text
    assert read_file_contents(tmp_path).items() >= before.items()
    heights = {"a/x.png": 21, "a/x-2.png": 20, "b/x.png": 22, "a/own-2.png": 24}
    assert list_relative_paths(tmp_path / "masks") == {*heights, "a/own.png"}
    assert (
        list_relative_paths(tmp_path / "uncertain")
        == list_relative_paths(tmp_path / "dataset_masks")
        == heights.keys()
    )
    assert list_relative_paths(tmp_path / "overlays") == {
        name.replace("png", "jpg") for name in heights
    }
    for name, height in heights.items():
        with Image.open(tmp_path / "masks" / name) as mask:
            assert (mask.mode, mask.height) == ("P", height)


def test_equal_names_in_different_directories_need_one_allocation_attempt(tmp_path):
    paths = [tmp_path / str(index) / "image.png" for index in range(300)]
    inputs = find_inputs(paths, tmp_path / "out")
    checked_stems = []
    stems = StemAllocator(inputs)
    for image in inputs:
        stems.allocate(image, lambda stem: checked_stems.append(stem) or True)
    assert [stem.as_posix() for stem in checked_stems] == [f"{index}/image" for index in range(300)]
    colliding_inputs = [
        InputImage(path, path) for path in (tmp_path / "a.b.png", tmp_path / "A.B.jpg")
    ]
    assert [
        stem.name for stem in map(StemAllocator(colliding_inputs).allocate, colliding_inputs)
    ] == ["a.b", "A.B-2"]


def test_edited_masks_are_preserved_and_unmodified_masks_are_replaced(segmenter, tmp_path):
    images = [save_image(tmp_path / f"in/{name}.png", IMAGE) for name in "ab"]
    output_directory = tmp_path / "out"
    predict_files(segmenter, images, output_directory)
    with Image.open(output_directory / "masks/a.png") as mask:
        text = PngImagePlugin.PngInfo()
        for key, value in mask.text.items():
            text.add_text(key, value)
        mask.putpixel((0, 0), (mask.getpixel((0, 0)) + 1) % 3)
        mask.save(output_directory / "masks/a.png", pnginfo=text)
    corrected = (output_directory / "masks/a.png").read_bytes()
    modification_time = (output_directory / "masks/b.png").stat().st_mtime_ns - 10**10
    os.utime(output_directory / "masks/b.png", ns=(modification_time,) * 2)
    predict_files(segmenter, images, output_directory)
    assert (output_directory / "masks/a.png").read_bytes() == corrected
    assert list_relative_paths(output_directory / "masks") == {"a.png", "a-2.png", "b.png"}
    assert (output_directory / "masks/b.png").stat().st_mtime_ns > modification_time
    assert {row["mask"] for row in read_table(output_directory / "measurements.csv")} == {
        "masks/a-2.png",
        "masks/b.png",
    }


@pytest.mark.parametrize(
    ("layout", "output"),
    [
        ("images/a.png masks/a.png", "."),
        ("images/train/a.png labels/train/a.txt", "."),
        ("train/images/a.png train/masks/a.png", "train"),
        ("images/a.png masks/a.png", "masks"),
        ("images/a.png masks/a.png", "images/new"),
        ("train/a.png trainannot/a.png", "trainannot"),
        ("masks/a.png masks/b.png", "."),
        ("a.png a.json", "."),
    ],
)
def test_predictions_are_never_written_among_labels(segmenter, tmp_path, layout, output):
    root = tmp_path / "my_data"
    image = save_image(tmp_path / "new.png", IMAGE)
    for name in layout.split():
        save_image(root / name, LABELS, format="PNG")
    before = read_file_contents(root)
    with pytest.raises(rlseg.UserError, match="mix predictions with the labels"):
        predict_files(segmenter, [image], root / output)
    assert read_file_contents(root) == before
    assert predict_files(segmenter, [image], root / "predictions") == []


def test_one_failed_image_does_not_abort_the_batch(segmenter, tmp_path, caplog):
    images = [save_image(tmp_path / f"in/{name}.png", IMAGE) for name in ("a/x", "b/x")]
    save_image(tmp_path / "out/overlays/a", IMAGE, format="PNG")  # blocks a directory
    assert predict_files(segmenter, images, tmp_path / "out") == images[:1]
    assert list_relative_paths(tmp_path / "out/masks") == {"b/x.png"}
    assert "1 of 2 images" in caplog.text


def test_an_image_too_wide_for_jpeg_gets_all_its_results(segmenter, tmp_path):
    image = save_image(tmp_path / "wide.png", np.tile(IMAGE[:2], (1, 1100, 1)))
    assert not predict_files(segmenter, [image], tmp_path / "out")
    for subdirectory in ("masks", "overlays", "uncertain"):
        assert Image.open(tmp_path / "out" / subdirectory / "wide.png").size == (66000, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 names")
def test_a_latin_1_file_name_is_predicted(segmenter, tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    for file_name in (name, name, "b.png"):
        assert not predict_files(
            segmenter, [save_image(tmp_path / file_name, IMAGE)], tmp_path / "out"
        )
    assert list_relative_paths(tmp_path / "out/masks") == {name, "b.png"}
    assert len(read_table(tmp_path / "out/measurements.csv")) == 6


def test_measurements_match_manual_calculation():
    labels = np.array([[1, 0, 0, 1], [0, 1, 0, 0]], np.uint8)
    confidence = np.where(labels, np.array([[0.5], [0.8]]), 1)
    rows = measurements.measure_classes(
        SimpleNamespace(labels=labels, confidence=confidence), ["a", "=1+1", "c"]
    )
    assert [list(row.values()) for row in rows] == [
        ["a", 5, "0.625", 1, "1.0000"],
        ["'=1+1", 3, "0.375", 2, "0.6000"],
        ["c", 0, "0", 0, ""],
    ]


def test_measurements_cover_every_mask_and_preserve_an_edited_table(segmenter, tmp_path):
    output_directory = tmp_path / "out"
    for name, image in (("@a.png", IMAGE), ("b.png", IMAGE[:30]), ("b.png", IMAGE[:30])):
        predict_files(segmenter, [save_image(tmp_path / name, image)], output_directory)
    rows = read_table(output_directory / "measurements.csv")
    assert [row["image"] for row in rows] == ["'@a.png"] * 3 + ["b.png"] * 3
    for row in rows:
        mask = np.asarray(Image.open(output_directory / row["mask"]))
        class_mask = mask == segmenter.class_names.index(row["class"])
        assert (int(row["pixels"]), float(row["share"])) == pytest.approx(
            (class_mask.sum(), class_mask.mean())
        )
    (output_directory / "measurements.csv").write_text("my notes")
    predict_files(segmenter, [tmp_path / "b.png"], output_directory)
    assert (output_directory / "measurements.csv").read_text() == "my notes"
    assert len(read_table(output_directory / "measurements-2.csv")) == 3


def test_a_geotiffs_mask_keeps_its_georeference(segmenter, tmp_path):
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 8, 0, 3072, 0, 1, 32633)
    tags = [
        (33550, "d", 3, (0.5, 0.5, 0), False),
        (33922, "d", 6, (0, 0, 0, 400000, 5000000, 0), False),
        (34735, "H", len(keys), keys, False),
        (34737, "s", 0, "UTM 33N|", False),
    ]
    tifffile.imwrite(tmp_path / "map.tif", IMAGE, extratags=tags)
    assert not predict_files(segmenter, [tmp_path / "map.tif"], tmp_path / "out")
    with (
        tifffile.TiffFile(tmp_path / "map.tif") as source,
        tifffile.TiffFile(tmp_path / "out/masks/map.tif") as mask,
    ):
        assert mask.geotiff_metadata == source.geotiff_metadata
        assert mask.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32633
        np.testing.assert_array_equal(mask.asarray(), segmenter.predict(IMAGE).labels)


def test_results_keep_a_world_file_and_exclude_nodata(segmenter, tmp_path):
    valid_mask = np.ones(LABELS.shape, bool)
    valid_mask[:, 35:] = False
    path = tmp_path / "in/map.tif"
    path.parent.mkdir()
    pixels = np.where(valid_mask[..., None], IMAGE, np.nan).astype(np.float32)
    tifffile.imwrite(path, pixels, photometric="rgb", extratags=[(42113, "s", 0, "nan", False)])
    output_directory = tmp_path / "out"
    assert not predict_files(segmenter, [path], output_directory)
    path.with_suffix(".tfw").write_text("0.5\n0\n0\n-0.5\n400000.25\n4999999.75\n")
    assert not predict_files(segmenter, [path], output_directory, annotations="labelme")

    assert list_relative_paths(output_directory / "masks") == {"map.tif"}
    with tifffile.TiffFile(output_directory / "masks/map.tif") as tiff:
        mask = tiff.asarray()
        tags = tiff.pages.first.tags
        assert tags[33550].value[:2] == (0.5, 0.5)
        assert tags[33922].value == (0, 0, 0, 400000, 5000000, 0)
        assert tags[42113].value == "255"
    np.testing.assert_array_equal(mask != 255, valid_mask)
    rows = read_table(output_directory / "measurements.csv")
    assert [int(row["pixels"]) for row in rows] == np.bincount(mask.ravel())[:3].tolist()
    assert sum(float(row["share"]) for row in rows) == pytest.approx(1)
    shapes = json.loads((output_directory / "annotations/map.json").read_bytes())["shapes"]
    assert max(x for shape in shapes for x, _ in shape["points"]) <= 35


def test_stack_input_produces_stack_results(segmenter, tmp_path):
    slices = np.stack([IMAGE, IMAGE[::-1], IMAGE[:, ::-1]])
    tifffile.imwrite(tmp_path / "stack.tif", slices, photometric="rgb")
    assert not predict_files(segmenter, [tmp_path / "stack.tif"], tmp_path / "out")
    expected = [prediction.labels for prediction in segmenter.predict(list(slices))]
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/masks/stack.tif"), expected)
    assert tifffile.imread(tmp_path / "out/overlays/stack.tif").shape == slices.shape
    assert [row["slice"] for row in read_table(tmp_path / "out/measurements.csv")] == list(
        "111222333"
    )
    assert len(segmenter.predict(tmp_path / "stack.tif")) == 3


def test_dataset_masks_preserve_negative_label_values(segmenter, tmp_path, monkeypatch):
    codes = np.array([-1, 1, 70000])
    monkeypatch.setattr(segmenter, "classes", replace(segmenter.classes, codes=codes.tolist()))
    predict_files(
        segmenter, [save_image(tmp_path / "a.png", IMAGE)], tmp_path / "out", dataset_masks=True
    )
    written = tifffile.imread(tmp_path / "out/dataset_masks/a.tif")
    np.testing.assert_array_equal(written, codes[segmenter.predict(IMAGE).labels])


def test_segmentation_repr_and_overlay(segmenter, tmp_path):
    first, second = segmenter.predict([save_image(tmp_path / "a.png", IMAGE), IMAGE[:20, 20:40]])
    assert (first.labels.shape, second.labels.shape) == ((40, 60), (20, 20))
    assert repr(first).startswith("<Segmentation 60x40: ground ")
    (tmp_path / "shown.png").write_bytes(first._repr_png_())
    np.testing.assert_array_equal(Image.open(tmp_path / "shown.png"), first.overlay())
    blended = (IMAGE.astype(int) + segmenter.class_colours[first.labels]) / 2
    expected = np.where(first.labels[..., None] > 0, blended, IMAGE)
    np.testing.assert_allclose(first.overlay(), expected, atol=1.5)
