"""A corrupt list, table, annotation file or TIFF yields a consistent result or a UserError."""

import numpy as np
import pytest

from rlseg.data.data_source import DataSource
from rlseg.data.labels.class_tables import read_class_table
from rlseg.data.labels.classes import Classes
from rlseg.data.sample_reader import SampleReader
from rlseg.data.sources.pairing.pair_lists import read_pair_list
from rlseg.runs.migrations.sample_readers import restore_reader
from tests.data.directories import (
    ANNOTATION_WRITERS,
    HEIGHT,
    WIDTH,
    generate_scene,
    save_tiff,
    write_scenes,
)
from tests.mutations import read_mutated_files


def test_mutated_pair_lists(tmp_path):
    write_scenes(tmp_path, range(6))
    path = tmp_path / "train.txt"
    path.write_text("".join(f"D:\\data\\images\\{n}.png masks/{n}.png\n" for n in range(6)))
    expected_pairs = set(read_pair_list(path, [tmp_path]))
    results = list(read_mutated_files(path, lambda path: read_pair_list(path, [tmp_path]), 100))
    # A mutation affects at most two lines, and the other lines resolve to the same files.
    assert all(len(set(pairs) - expected_pairs) <= 2 for pairs in results)
    assert len(results) > 20


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "# classes\nsky 0\nroad 7\ntall tree 128\ncar 255\n"),
        ("classes.csv", 'id,name,r,g,b\n0,sky,1,2,3\n7,"road, wet",4,5,6\n9,car,7,8,9\n'),
        ("labelmap.txt", "# label:color\nsky:1,2,3::\nroad:4,5,6::\ncar:7,8,9::\n"),
        ("dataset.json", '{"name": "roads", "labels": {"sky": 0, "road": 1, "car": 2}}'),
    ],
)
def test_mutated_class_tables(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    results = list(read_mutated_files(tmp_path / name, read_class_table, 100))
    for name, value, colour in (entry for table in results for entry in table):
        assert name
        assert abs(value) < 2**32
        assert 0 <= (colour or 0) < 2**24
    assert results


@pytest.mark.parametrize(
    ("tool", "name"),
    [*((tool, None) for tool in ANNOTATION_WRITERS), ("yolo", "labels/train/0.txt")],
)
def test_mutated_annotation_files(tmp_path, tool, name):
    def read_dataset(path):
        dataset = DataSource(str(tmp_path)).load()
        dataset.validate_splits("train")
        return dataset

    path = ANNOTATION_WRITERS[tool](tmp_path)
    result_count = 0
    for dataset in read_mutated_files(tmp_path / name if name else path, read_dataset, 25):
        labels = dataset.reader.read_labels(dataset.splits["train"][0])
        counts = dataset.count_class_pixels("train")[0]
        assert labels.shape == (HEIGHT, WIDTH)
        assert np.bincount(labels.ravel() % len(counts), minlength=len(counts)).tolist() == [
            *counts
        ]
        result_count += 1
    assert result_count


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_mutated_tiff_files(tmp_path, compression, version):
    stack = np.array([generate_scene(n)[0][:20, :24, 0] for n in range(2)], np.uint16)
    path = save_tiff(tmp_path / "a.tif", stack, compression=compression)
    reader = restore_reader(SampleReader(Classes(["a", "b"], [0, 1], [0, 1], []), version=version))
    results = list(
        read_mutated_files(path, lambda path: [*reader.read_rgb_pages(path)], 50, range(260))
    )
    assert all(page.dtype == np.uint8 and page.shape[2] == 3 for pages in results for page in pages)
    assert results
