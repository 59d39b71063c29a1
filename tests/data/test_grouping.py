"""The holdout keeps groups together, and covers strata and rare classes."""

import itertools

import pytest

from rlseg.utils.errors import UserError
from tests.data.directories import load_dataset, write_scenes

SURNAMES = [f"{first}{second}" for first in ("ab", "del", "mor", "tan") for second in "aeio"]


def write_directories(root, directories, names, values=(0, 1)):
    for number, (directory, name) in enumerate(itertools.product(directories, names)):
        name = name.format(number=number)
        paths = f"images/{directory}/{name}.png", f"masks/{directory}/{name}.png"
        write_scenes(root, [number], *paths, values)


def list_directories(dataset, depth=1):
    return [{pair.image.parts[-depth - 1] for pair in dataset.splits[s]} for s in ("train", "val")]


@pytest.mark.parametrize(
    ("directories", "names"),
    [
        ([f"part_{n}" for n in range(12)], ["{number}a", "{number}b", "{number}c"]),
        (["anna", "bert", "carl", "dora", "emil"], ["front", "back", "top"]),
        (SURNAMES, ["a{number}", "b{number}"]),
        ([f"batch{n % 2}/P{n}" for n in range(10)], ["a{number}", "b{number}"]),
    ],
)
def test_directories_of_individuals_stay_in_one_split(tmp_path, directories, names):
    write_directories(tmp_path, directories, names)
    train, val = list_directories(load_dataset(tmp_path))
    assert val
    assert not train & val


def test_studies_stay_with_their_patient(tmp_path):
    directories = [f"patient{n}/study{m}" for n in range(8) for m in range(2)]
    write_directories(tmp_path, directories, ["a{number}", "b{number}"])
    train, val = list_directories(load_dataset(tmp_path), depth=2)
    assert not train & val


@pytest.mark.parametrize(
    "directories", [["crack", "dent", "scratch"], ["Class1", "Class2", "Class3"]]
)
def test_category_directories_occur_in_both_splits(tmp_path, directories):
    write_directories(tmp_path, directories, [f"{{number}}_{n}" for n in range(10)])
    assert list_directories(load_dataset(tmp_path)) == [set(directories)] * 2


def test_groups_are_stratified_by_their_category(tmp_path):
    directories = [
        f"{category}/part{category[0]}{n}" for category in ("dent", "hole") for n in range(10)
    ]
    write_directories(tmp_path, directories, ["a{number}", "b{number}"])
    dataset = load_dataset(tmp_path)
    assert not set.intersection(*list_directories(dataset))
    assert list_directories(dataset, depth=2) == [{"dent", "hole"}] * 2


@pytest.mark.parametrize("seed", range(3))
def test_rare_classes_occur_in_both_splits(tmp_path, seed):
    numbers = range(100 * seed, 100 * seed + 40)
    write_scenes(tmp_path, numbers[:35])
    write_scenes(tmp_path, numbers[35:37], values=(0, 2))
    write_scenes(tmp_path, numbers[37:39], values=(0, 3))
    write_scenes(tmp_path, numbers[39:], values=(0, 4))
    dataset = load_dataset(tmp_path)
    assert len(dataset.splits["val"]) == 4
    assert dataset.count_class_pixels("train").any(0)[:5].all()
    assert dataset.count_class_pixels("val").any(0)[:4].all()


def test_group_by_overrides_the_inferred_grouping(tmp_path):
    write_directories(
        tmp_path, ["crack", "dent", "scratch"], [f"p{n % 5}_{{number}}" for n in range(10)]
    )
    assert not set.intersection(*list_directories(load_dataset(tmp_path, group_by="directory")))
    splits = load_dataset(tmp_path, group_by=r"(p\d+)_").splits
    train, val = ({pair.image.stem[:2] for pair in splits[split]} for split in ("train", "val"))
    assert len(val) == 1
    assert not train & val
    with pytest.raises(UserError, match="matches no image path"):
        load_dataset(tmp_path, group_by="patient")


def test_group_by_image_separates_numbered_directories(tmp_path):
    write_directories(tmp_path, ["day1", "day2", "day3"], [f"{{number}}_{n}" for n in range(10)])
    dataset = load_dataset(tmp_path, group_by="image")
    assert list_directories(dataset) == [{"day1", "day2", "day3"}] * 2
