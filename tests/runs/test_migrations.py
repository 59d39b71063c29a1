"""Runs of formats 1 and 2 keep their splits and decoding. Those versions wrote the literals."""

import msgspec
import numpy as np
import pytest

from rlseg.data.data_source import DataSource
from rlseg.data.decoding import Decoder
from rlseg.data.sample_reader import SampleReader
from rlseg.data.splitting.split_record import RecordedImage
from rlseg.data.statistics.inspection import inspect_image
from rlseg.runs.migrations.sample_readers import migrate_reader, restore_reader
from rlseg.runs.migrations.split_records import StoredSplitRecord, migrate_record
from rlseg.runs.migrations.unlabelled_images import create_unlabelled_finder
from rlseg.utils.errors import UserError
from tests.data.directories import generate_scene, write_scenes
from tests.runs.migration_datasets import WRITERS

# Run format, data set, validation images, training fingerprint, validation fingerprint.
STORED_RUNS = [
    (1, "directory_per_part", {"1"}, "19 pairs, b530f9c57a39", "1 pairs, 24385c858208"),
    (1, "masks_beside_coco", {"1"}, "11 pairs, 8a74ff5a7965", "1 pairs, 24385c858208"),
    (1, "low_bit_masks", {"1"}, "11 pairs, 4d9047e320a8", "1 pairs, 0f96403f8f40"),
    (2, "directory_per_part", {"2", "3", "12"}, "17 pairs, 8458d1b30080", "3 pairs, 3d22fe7c4518"),
    (2, "masks_beside_coco", {"1", "2", "3"}, "9 pairs, 95ebbb886c5d", "3 pairs, 21c19b749e2f"),
    (2, "low_bit_masks", {"1", "2", "3"}, "9 pairs, c654eec8bf0b", "3 pairs, d58db18f4faa"),
    *(
        (
            run_format,
            "image_in_both_splits",
            {"6", "7", "8", "copy"},
            "6 pairs, 6e2ff9d7b632",
            "4 pairs, 54db04072cfb",
        )
        for run_format in (1, 2)
    ),
]


def create_reader(run_format, foreground_value=1):
    classes = {
        "names": ["a", "b"],
        "colours": [0, 1],
        "codes": [0, foreground_value],
        "ignored": [],
    }
    stored = {"classes": classes, "pixels": {} if run_format == 2 else None}
    return restore_reader(msgspec.convert(migrate_reader(stored), SampleReader))


def create_record(root, run_format, val_stems, train_fingerprint, val_fingerprint):
    record = None
    if run_format == 2:
        record = StoredSplitRecord()
        for path in sorted(root.glob("images/**/*.bmp")):
            images = record.val if path.stem in val_stems else record.train
            images.append(RecordedImage.from_image(path.name, inspect_image(path, None, Decoder())))
    fingerprints = {"the training data": train_fingerprint, "the validation data": val_fingerprint}
    return migrate_record(record, {"DATA_DIR": repr(str(root))}, fingerprints, lambda path: None)


def copy_through_json(value, value_type):
    return msgspec.json.decode(msgspec.json.encode(value), type=value_type)


@pytest.mark.parametrize(("run_format", "name", "val_stems", "train", "val"), STORED_RUNS)
def test_stored_run_keeps_its_splits_and_labels(tmp_path, run_format, name, val_stems, train, val):
    WRITERS[name](tmp_path)
    reader = create_reader(run_format, 85 if name == "low_bit_masks" else 1)
    record = create_record(tmp_path, run_format, val_stems, train, val)
    for _ in range(2):  # as first stored, and then as resuming rewrites it
        dataset = DataSource(str(tmp_path)).load(reader=reader, splitter=record.create_splitter())
        dataset.validate_splits("train", "val")
        assert dataset.compute_fingerprint("train") == train
        assert dataset.compute_fingerprint("val") == val
        assert {pair.image.stem for pair in dataset.splits["val"]} == val_stems
        pair = dataset.splits["train"][0]
        np.testing.assert_array_equal(
            reader.read_labels(pair), generate_scene(int(pair.image.stem))[1]
        )
        reader = restore_reader(copy_through_json(reader, SampleReader))
        record = copy_through_json(dataset.split_record, StoredSplitRecord)


@pytest.mark.parametrize(("run_format", "accepts_five_bands"), [(1, False), (2, True)])
def test_reader_keeps_its_format_through_json(run_format, accepts_five_bands):
    reader = restore_reader(copy_through_json(create_reader(run_format), SampleReader))
    array = np.zeros((8, 8, 5), np.uint8)
    if accepts_five_bands:
        assert reader.read_image(array).shape == (8, 8, 3)
    else:
        with pytest.raises(UserError, match="3 or 4"):
            reader.read_image(array)


@pytest.mark.parametrize(
    ("run_format", "expected_stems"), [(1, {"1", "1_flipped"}), (2, {"1_flipped", "30"})]
)
def test_stored_run_keeps_its_unlabelled_images(tmp_path, run_format, expected_stems):
    root = tmp_path / "labelled"
    WRITERS["masks_beside_coco"](root)
    (stored_run,) = (run for run in STORED_RUNS if run[:2] == (run_format, "masks_beside_coco"))
    splitter = create_record(root, run_format, *stored_run[2:]).create_splitter()
    dataset = DataSource(str(root)).load(reader=create_reader(run_format), splitter=splitter)
    write_scenes(tmp_path / "new", [1])  # a validation image, saved again
    write_scenes(tmp_path / "new", [30], "images/{n}.tga")
    write_scenes(tmp_path / "new", [31], "images/1_flipped.png")
    images = create_unlabelled_finder(dataset).find_images(tmp_path / "new/images")
    assert {path.stem for path in images} == expected_stems
