"""No score includes an image that the run, or one of its ancestors, trained on."""

import dataclasses
import os

import numpy as np
import pytest

from rlseg.data.data_source import DataSource
from rlseg.data.evaluation_split import select_evaluation_pairs
from rlseg.data.label_watcher import LabelWatcher
from rlseg.data.splitting.splitter import DescendantSplitter, Splitter
from rlseg.data.unlabelled_images import UnlabelledImageFinder
from rlseg.utils.errors import UserError
from tests.data.directories import generate_scene, load_dataset, write_scenes
from tests.helpers import save_image


def write_split(root, split, numbers, name="{n}", suffix="png"):
    write_scenes(root, numbers, f"images/{split}/{name}.{suffix}", f"masks/{split}/{name}.png")


def get_numbers(pairs):
    return {int(pair.image.stem.removeprefix("copy")) for pair in pairs}


def list_scored_numbers(dataset, root, split="val"):
    source = DataSource(str(root))
    splitter = Splitter(dataset.split_record)
    pairs = select_evaluation_pairs(source, dataset.reader, splitter, str(split), str(root))
    return get_numbers(pairs)


@pytest.fixture
def first_run(tmp_path):
    """The data set of a run on unsplit data, which is then exported again with splits."""
    write_scenes(tmp_path / "flat", range(20))
    write_split(tmp_path / "export", "train", range(8, 20), "copy{n}", "jpg")
    write_split(tmp_path / "export", "val", [*range(8), 30, 31], "copy{n}", "jpg")
    return load_dataset(tmp_path / "flat")


@pytest.fixture
def unseen_numbers(first_run):
    return {*range(8), 30, 31} - get_numbers(first_run.splits["train"])


def test_evaluate_excludes_trained_images_from_a_declared_split(
    first_run, unseen_numbers, tmp_path
):
    assert list_scored_numbers(first_run, tmp_path / "export") == unseen_numbers
    assert list_scored_numbers(first_run, tmp_path / "export", "train") == set(range(8, 20))


def test_evaluate_excludes_trained_images_from_a_list_file(first_run, tmp_path):
    list_path = tmp_path / "flat/all.txt"
    list_path.write_text("".join(f"images/{n}.png masks/{n}.png\n" for n in range(20)))
    expected = get_numbers(first_run.splits["val"])
    assert list_scored_numbers(first_run, tmp_path / "flat", list_path) == expected


def test_descendants_never_score_what_an_ancestor_trained_on(first_run, unseen_numbers, tmp_path):
    write_scenes(tmp_path / "other", range(50, 60))
    second = DataSource(str(tmp_path / "other")).load(
        splitter=DescendantSplitter([Splitter(first_run.split_record)])
    )
    assert list_scored_numbers(second, tmp_path / "export") == unseen_numbers
    source = DataSource(str(tmp_path / "export"))
    third = source.load(splitter=DescendantSplitter([Splitter(second.split_record)]))
    assert get_numbers(third.splits["val"]) == unseen_numbers
    resumed = source.load(reader=third.reader, splitter=Splitter(third.split_record))
    assert resumed.splits == third.splits


def test_no_holdout_is_drawn_from_an_ancestors_training_images(first_run, tmp_path):
    write_scenes(tmp_path / "subset", get_numbers(first_run.splits["train"]))
    dataset = DataSource(str(tmp_path / "subset")).load(
        splitter=DescendantSplitter([Splitter(first_run.split_record)])
    )
    with pytest.raises(UserError, match="An earlier run trained on these images"):
        dataset.validate_splits("train", "val")
    with pytest.raises(UserError, match="pass --split train"):
        list_scored_numbers(first_run, tmp_path / "subset")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_an_image_in_two_splits_is_excluded_from_training(tmp_path, suffix):
    write_split(tmp_path, "train", range(8))
    write_split(tmp_path, "val", (0, 1, 10), "copy{n}", suffix)
    write_split(tmp_path, "test", (2, 11), "copy{n}", suffix)
    dataset = DataSource(str(tmp_path)).load()
    assert get_numbers(dataset.splits["train"]) == set(range(3, 8))
    assert get_numbers(dataset.splits["val"]) == {0, 1, 10}
    assert "2 images are left out of training, as they are also in val" in dataset.description


def test_equal_splits_are_reported_as_an_overfitting_check(tmp_path):
    for split in ("train", "val"):
        write_split(tmp_path, split, range(3))
    dataset = load_dataset(tmp_path)
    assert get_numbers(dataset.splits["train"]) == {0, 1, 2}
    assert "overfitting check" in dataset.description
    assert list_scored_numbers(dataset, tmp_path) == {0, 1, 2}


def test_validation_excludes_the_training_images_if_it_contains_all_of_them(tmp_path):
    write_split(tmp_path, "train", range(3))
    write_split(tmp_path, "val", range(5))
    splits = load_dataset(tmp_path).splits
    assert [get_numbers(pairs) for pairs in splits.values()] == [{0, 1, 2}, {3, 4}]


def test_images_from_a_fixed_camera_are_not_duplicates(tmp_path):
    rng = np.random.default_rng(0)
    background, labels = generate_scene(0)
    for number in range(40):
        split = "val" if number < 8 else "train"
        save_image(
            tmp_path / f"images/{split}/{number}.png", background + rng.integers(0, 6, (40, 48, 1))
        )
        save_image(tmp_path / f"masks/{split}/{number}.png", labels)
    dataset = load_dataset(tmp_path)
    assert len(dataset.splits["train"]) == 32
    assert len(list_scored_numbers(dataset, tmp_path)) == 8


def test_the_label_watcher_reports_new_contents_only(tmp_path):
    write_scenes(tmp_path, range(4))
    dataset = load_dataset(tmp_path)
    watcher = LabelWatcher(list(dataset.stats), dataset.reader)
    os.utime(tmp_path / "masks/0.png", (1, 1))
    (tmp_path / "masks/1.png").write_bytes(b"damaged")
    watcher.check_unchanged()
    save_image(tmp_path / "masks/2.png", generate_scene(9)[1])
    with pytest.raises(UserError, match=r"(?s)1 mask files have changed.*2\.png"):
        watcher.check_unchanged()


def test_student_is_not_scored_on_its_unlabelled_images(tmp_path):
    write_scenes(tmp_path / "labelled", range(10))
    write_scenes(tmp_path / "unlabelled", range(20, 24))
    write_scenes(tmp_path / "new", range(20, 28), "images/{n}.jpg")
    student = DataSource(str(tmp_path / "labelled")).load()
    images = UnlabelledImageFinder(student).find_images(tmp_path / "unlabelled/images")
    record = dataclasses.replace(student.split_record, unlabelled=list(images.values()))
    student = dataclasses.replace(student, split_record=record)
    assert list_scored_numbers(student, tmp_path / "new") == set(range(24, 28))
    assert list_scored_numbers(student, tmp_path / "labelled") == get_numbers(student.splits["val"])
