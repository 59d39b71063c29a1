"""Tests which images suggest selects, and the files that it writes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rlseg
from rlseg.active_learning import ranking
from rlseg.active_learning.labelled_images import LabelledData
from tests.helpers import CHECKPOINTS, CLASS_COLOURS, call_command, make_gin_flags, save_image

TINY_BACKBONE = (
    "--weights",
    CHECKPOINTS / "dinov2.safetensors",
    *make_gin_flags("DINOv2.layers=(-1,)"),
)


def create_image(seed, class_count=3):
    return (
        CLASS_COLOURS[np.random.default_rng(seed).integers(0, class_count, (5, 6))]
        .repeat(8, 0)
        .repeat(8, 1)
    )


def read_suggestions(directory):
    return [Path(line) for line in (directory / "suggestions.txt").read_text().splitlines()]


def test_coverage_selects_one_image_per_cluster_by_descending_size():
    clusters = np.repeat(range(4), [5, 30, 15, 10])
    points = np.eye(8)[clusters] + np.random.default_rng(0).normal(0, 0.03, (60, 8))
    embeddings = points / np.linalg.norm(points, axis=1, keepdims=True)
    order = list(ranking.rank_by_coverage(embeddings, embeddings[:0]))
    assert clusters[order[:4]].tolist() == [1, 2, 3, 0]
    assert sorted(order) == list(range(60))
    with_labels = list(ranking.rank_by_coverage(embeddings, embeddings[clusters == 1][:1]))
    assert clusters[with_labels[:3]].tolist() == [2, 3, 0]


def test_uncertainty_in_rarely_labelled_classes_ranks_first():
    gains = np.array([[0.5, 0, 0], [0, 0.05, 0], [0, 0.04, 0], [0, 0, 0.02]])
    assert list(ranking.rank_by_gain(gains, np.array([10, 0, 0]))) == [1, 3, 2, 0]


@pytest.mark.parametrize(("max_count", "expected"), [(4, [0, 2, 5, 7]), (99, list(range(10)))])
def test_labelled_pairs_are_sampled_evenly(max_count, expected):
    assert (
        LabelledData(range(10), set(), [], set(), np.zeros(1), None).sample_train_pairs(max_count)
        == expected
    )


def test_suggest_without_a_run_skips_duplicates_and_labelled_images(tmp_path, caplog):
    pool = tmp_path / "images"
    output_directory = tmp_path / "out"
    for seed in range(5):
        save_image(pool / f"{seed}.png", create_image(seed))
        for copy_index in range(3 * (seed % 2)):
            save_image(
                pool / f"{seed}_{copy_index}.jpg", create_image(seed) + copy_index, quality=95
            )
    (pool / "3.json").write_text('{"shapes": []}')
    save_image(tmp_path / "masks/4.png", create_image(4)[..., 0])
    (pool / "bad.png").write_text("not an image")
    assert (
        call_command(
            "suggest", "--count", 5, "--output_dir", output_directory, *TINY_BACKBONE, pool
        )
        == 2
    )
    assert sorted(path.name[0] for path in read_suggestions(output_directory)) == ["0", "1", "2"]
    assert {path.name for path in (output_directory / "annotations").iterdir()} == {
        path.name for path in read_suggestions(output_directory)
    }
    assert "bad.png cannot be read" in caplog.text

    (output_directory / "suggestions.txt").write_text("my notes")
    with pytest.raises(rlseg.UserError, match="has been edited"):
        call_command("suggest", "--count", 5, "--output_dir", output_directory, pool)
    with pytest.raises(rlseg.UserError, match="--count must be"):
        call_command("suggest", "--count", 0, "--output_dir", output_directory, pool)


def test_suggest_with_a_run_skips_its_dataset_and_writes_pre_annotations(trained, data, tmp_path):
    pool = tmp_path / "pool"
    output_directory = tmp_path / "out"
    new_paths = [save_image(pool / f"new{seed}.png", create_image(seed)) for seed in range(3)]
    save_image(pool / "blank.png", create_image(0, class_count=1))
    save_image(pool / "renamed.bmp", Image.open(data / "images/train/0_0.png"))
    flags = (
        "--run_dir",
        trained,
        "--count",
        9,
        "--output_dir",
        output_directory,
        *make_gin_flags("EVAL_ROLLOUT_STEPS=1"),
    )
    assert call_command("suggest", *flags, pool, data) == 0
    assert set(read_suggestions(output_directory)[:3]) == set(new_paths)
    assert read_suggestions(output_directory)[3:] == [pool / "blank.png"]
    annotation = json.loads(next(output_directory.glob("annotations/**/new0.json")).read_bytes())
    assert {shape["label"] for shape in annotation["shapes"]} == {"ground", '<b>&"é', "sky"}
