"""Selection of the holdout, of the evaluation pairs and of unlabelled images."""

import json
import os
import shutil
import sys

import msgspec
import numpy as np
import pytest
from PIL import Image

from rlseg.data.data_source import DataSource
from rlseg.data.evaluation_split import select_evaluation_pairs
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.splitting.splitter import DescendantSplitter, Splitter
from rlseg.data.unlabelled_images import UnlabelledImageFinder
from rlseg.runs.migrations.format_1_decoding import Format1SampleReader
from rlseg.runs.migrations.format_1_splits import Format1Splits
from rlseg.runs.migrations.split_records import StoredSplitRecord
from rlseg.utils.errors import UserError
from tests.data.directories import generate_scene, load_dataset, write_scenes
from tests.helpers import save_image, start_command, wait_for_exit


def get_stems(pairs):
    return {pair.image.stem for pair in pairs}


def convert_images_to_jpeg(root, prefix=""):
    for path in sorted(root.glob("images/*.png")):
        Image.open(path).save(path.with_name(f"{prefix}{path.stem}.jpg"), quality=85)
        path.unlink()
        (root / "masks" / path.name).rename(root / "masks" / f"{prefix}{path.name}")


class FakeRun:
    """The reader and the split record of a run on twenty images without declared splits."""

    def __init__(self, root):
        write_scenes(root, range(20), values=range(3))
        dataset = load_dataset(root)
        self.source = DataSource(str(root))
        self.reader = dataset.reader
        serialized = msgspec.json.encode(dataset.split_record)
        self.record = msgspec.json.decode(serialized, type=SplitRecord)
        self.val_stems = get_stems(dataset.splits["val"])

    def select_pairs(self, data_dir=None, split="val"):
        return select_evaluation_pairs(
            self.source, self.reader, Splitter(self.record), str(split), data_dir and str(data_dir)
        )


@pytest.fixture
def run(tmp_path):
    return FakeRun(tmp_path / "original")


@pytest.mark.parametrize(("count", "expected_size"), [(2, 1), (8, 2), (20, 3), (21, 3), (60, 6)])
def test_holdout_size_follows_the_example_count(tmp_path, count, expected_size):
    write_scenes(tmp_path, range(100 * count, 101 * count))
    assert len(load_dataset(tmp_path).splits["val"]) == expected_size


def create_video_frames(image, rng):
    return {f"_{n}": np.roll(image, n // 6, 1) + rng.integers(0, 4, image.shape) for n in range(12)}


def create_transformed_copies(image, rng):
    return {"a": image, "b": image[::-1], "c": np.rot90(image), "d": image * 0.7}


def create_roboflow_crops(image, rng):
    return {f"_jpg.rf.{n}abc": image[n * 8 :, n * 8 :] for n in range(3)}


@pytest.mark.parametrize(
    "create_copies", [create_video_frames, create_transformed_copies, create_roboflow_crops]
)
def test_near_duplicates_stay_in_one_split(tmp_path, create_copies):
    for n in range(10):
        for suffix, image in create_copies(generate_scene(n)[0], np.random.default_rng(n)).items():
            save_image(tmp_path / f"images/{n}{suffix}.png", image)
            save_image(tmp_path / f"masks/{n}{suffix}.png", np.indices(image.shape[:2])[0] < 9)
    splits = load_dataset(tmp_path).splits
    train, val = ({stem[0] for stem in get_stems(splits[split])} for split in ("train", "val"))
    assert len(val) == 1
    assert not train & val


def test_images_with_a_common_structure_are_not_duplicates(tmp_path):
    rows, columns = np.indices((40, 48))
    for image in write_scenes(tmp_path, range(40)):
        gradient = columns if int(image.stem) % 2 else rows
        disc = (np.hypot(rows - 20, columns - 24) < 20) * (150 + gradient)
        save_image(image, disc[..., None] + np.asarray(Image.open(image)) // 4)
    assert len(load_dataset(tmp_path).splits["val"]) == 4


def test_descendant_keeps_the_holdout_of_reencoded_and_extended_data(run, tmp_path):
    convert_images_to_jpeg(tmp_path / "original")
    write_scenes(tmp_path / "original", range(20, 60), values=range(3))
    splitter = DescendantSplitter([Splitter(run.record)])
    val = get_stems(run.source.load(splitter=splitter).splits["val"])
    assert len(val) == 6
    assert {stem for stem in val if int(stem) < 20} == run.val_stems


def test_only_the_holdout_of_the_training_data_set_is_scored(run, tmp_path):
    assert get_stems(run.select_pairs()) == run.val_stems
    moved = (tmp_path / "original").rename(tmp_path / "moved")
    convert_images_to_jpeg(moved, "new_")
    write_scenes(moved, range(20, 50), values=range(3))
    assert get_stems(run.select_pairs(moved)) == {f"new_{stem}" for stem in run.val_stems}


def test_brightened_images_are_matched_by_stem(run, tmp_path):
    for path in (tmp_path / "original/images").iterdir():
        save_image(path, np.asarray(Image.open(path)) * 0.8 + 50)
    assert get_stems(run.select_pairs()) == run.val_stems


@pytest.mark.parametrize("split", ["", "test/"])
def test_every_image_of_a_new_directory_is_scored(run, tmp_path, split):
    paths = f"{split}images/{{n}}.png", f"{split}masks/{{n}}.png"
    write_scenes(tmp_path / "new", range(50, 70), *paths, values=range(3))
    assert len(run.select_pairs(tmp_path / "new")) == 20


def test_masks_without_foreground_values_are_rejected(run, tmp_path):
    write_scenes(tmp_path / "new", range(50, 54), values=(0, 255))
    with pytest.raises(UserError, match="values 0, 255, none of which is an object"):
        run.select_pairs(tmp_path / "new")


@pytest.mark.parametrize("name", ["test.txt", "lists/test.txt"])
def test_list_entries_resolve_relative_to_the_list_file_first(run, tmp_path, name):
    expected = {}
    for n in range(3):
        paths = f"images/{n}.png", f"masks/{n}.png"
        expected |= write_scenes(tmp_path / "other", [50 + n], *paths, values=range(3))
    (tmp_path / "other/lists").mkdir()
    (tmp_path / "other" / name).write_text(
        "".join(f"images/{n}.png masks/{n}.png\n" for n in range(3))
    )
    assert [pair.image for pair in run.select_pairs(split=tmp_path / "other" / name)] == list(
        expected
    )


def test_a_run_of_format_1_keeps_its_pairs_and_its_holdout(tmp_path):
    """Format 1 did not recognise these split directories, and drew its holdout by file digest."""
    root = tmp_path / "original"
    for split, numbers in (("train2017", range(14)), ("val2017", range(14, 20))):
        write_scenes(root, numbers, f"images/{split}/{{n}}.bmp", f"masks/{split}/{{n}}.bmp")
    fingerprints = ["19 pairs, 8420e6401539", "1 pairs, 24385c858208"]
    stored = StoredSplitRecord(format_1=Format1Splits(str(root), *fingerprints))
    reader = Format1SampleReader(load_dataset(root).classes)
    record = stored
    for _ in range(2):
        resumed = DataSource(str(root)).load(reader=reader, splitter=record.create_splitter())
        assert [resumed.compute_fingerprint(split) for split in ("train", "val")] == fingerprints
        record = resumed.split_record

    splitter = stored.create_splitter()
    val = get_stems(resumed.splits["val"])
    for subdirectory in ("images", "masks"):
        (tmp_path / "flat" / subdirectory).mkdir(parents=True)
        for path in root.glob(f"{subdirectory}/*/*"):
            shutil.copy(path, tmp_path / "flat" / subdirectory)
    write_scenes(tmp_path / "flat", range(20, 60))
    flat = DataSource(str(tmp_path / "flat"))
    assert get_stems(select_evaluation_pairs(flat, reader, splitter, "val", flat.directory)) == val
    descendant = flat.load(splitter=DescendantSplitter([splitter]))
    assert {stem for stem in get_stems(descendant.splits["val"]) if int(stem) < 20} == val


def test_train_warns_of_a_class_that_validation_lacks(tmp_path):
    write_scenes(tmp_path, range(3), "images/train/{n}.png", "masks/train/{n}.png", range(3))
    write_scenes(tmp_path, range(3, 5), "images/val/{n}.jpg", "masks/val/{n}.png", (0, 1, 1))
    assert "val has no pixels of: class 2" in DataSource(str(tmp_path)).load().description


def test_unlabelled_images_exclude_validation_and_test_images(tmp_path):
    for split, numbers in (("train", (0, 1)), ("val", (2, 3)), ("test", (4, 5))):
        write_scenes(tmp_path, numbers, f"images/{split}/{{n}}.png", f"masks/{split}/{{n}}.png")
    for n in (2, 4, 6):
        save_image(tmp_path / f"more/{n}.jpg", generate_scene(n)[0])
    images = UnlabelledImageFinder(DataSource(str(tmp_path)).load()).find_images(tmp_path)
    assert list(images) == [tmp_path / "more/6.jpg"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_check_data_accepts_latin_1_names_without_importing_tensorflow(tmp_path):
    name = os.fsdecode(b"caf\xe9{n}.png")
    for split in ("train", "val"):
        write_scenes(tmp_path / "data", range(2), f"{split}/a/{name}", f"{split}/b/{name}")
    msgspec.json.encode(load_dataset(tmp_path / "data").split_record)
    flags = "--data_dir", tmp_path / "data", "--output", tmp_path / "report.json"
    output = wait_for_exit(
        start_command("check_data", "--gin_file", "custom.gin", *flags, PYTHONPROFILEIMPORTTIME="1")
    )
    assert "rlseg.data.data_source" in output
    assert " tensorflow\n" not in output
    assert "caf\\xe9" in json.loads((tmp_path / "report.json").read_bytes())["val"]["warnings"][0]
