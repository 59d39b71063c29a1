"""Tests high-resolution refinement on small objects that downscaling removes."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import rlseg
from rlseg.data.augmentation import Augmentation
from rlseg.data.data_source import DataSource
from rlseg.data.label_values import PADDING
from rlseg.data.resize_config import ResizeConfig
from rlseg.data.resolution_scale import is_downscaled, select_resolution_scale
from rlseg.data.sample_reader import SampleReader
from rlseg.data.stream import TrainingStream
from rlseg.exporters import quantization
from tests.helpers import (
    CHECKPOINTS,
    CLASS_COLOURS,
    SMALL_PYRAMID_BINDING,
    assert_same_weights,
    get_checkpoint_path,
    read_jsonl,
    save_image,
)

pytestmark = pytest.mark.usefixtures("module_grappler")

BINDINGS = (
    SMALL_PYRAMID_BINDING,
    *("Fit.long_side=96", "Fit.short_side=96", "Fit.enlarge_to=1", "CROP_SIZE=48", "BATCH_SIZE=2"),
    *(
        "DINOv2.layers=(-1,)",
        "DINOv2.width=16",
        "BaseHead.width=16",
        "SourceLook.widths=(16,16,16)",
    ),
    *("PRECISION=float32", "MAX_MINUTES=None", "MAX_STEPS=300", "CHECKPOINT_EVERY=295"),
    *(
        "Schedule.warmup_steps=2",
        "SpotChecks.time_share=0",
        "CLASSIFICATION_LR_RATIO=0.8",
        "POLICY_LR_RATIO=2",
    ),
)


def generate_sample(seed, count=12, size=288):
    """Returns a `size` x `size` image with `count` objects of 4x4 pixels, and its labels."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((size, size), np.uint8)
    for top, left in rng.integers(0, size - 4, (count, 2)):
        labels[top : top + 4, left : left + 4] = 1
    image = CLASS_COLOURS[labels] + rng.integers(-20, 20, (size, size, 3))
    return image.astype(np.uint8), labels


def fit_custom(data, run):
    weights = CHECKPOINTS / "dinov2.safetensors"
    return rlseg.fit("custom.gin", gin_params=BINDINGS, data_dir=data, weights=weights, run_dir=run)


@pytest.fixture(scope="module")
def large_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("small_objects")
    for seed in range(11):
        for subdirectory, array in zip(("images", "masks"), generate_sample(seed), strict=True):
            save_image(
                root / subdirectory / ("train" if seed < 8 else "val") / f"{seed}.png", array
            )
    return root


@pytest.fixture(scope="module")
def segmenter(large_data, tmp_path_factory):
    return fit_custom(large_data, tmp_path_factory.mktemp("run"))


def test_refinement_recovers_objects_lost_by_downscaling(segmenter):
    run = segmenter.run_directory.path
    assert "LOOK_DETAIL = 3.0" in (run / "config.gin").read_text("utf-8")
    assert "refining at 3 times that resolution" in (run / "log.txt").read_text("utf-8")
    base_miou, _, final_miou = read_jsonl(run / "metrics.jsonl", "val")[-1]["miou_by_step"]
    assert base_miou < 0.6
    assert final_miou > 0.75  # 0.83 to 0.9 across seeds, and about 0.6 with a fixed rule


def test_refined_fraction_grows_with_object_count(segmenter):
    empty_fraction, typical_fraction, dense_fraction = (
        np.mean(
            [
                segmenter.predict(generate_sample(seed, count)[0]).look_share
                for seed in range(20, 26)
            ]
        )
        for count in (0, 12, 60)
    )
    assert empty_fraction < 0.05
    assert typical_fraction == pytest.approx(0.25, abs=0.08)
    assert dense_fraction > 0.4


@pytest.mark.parametrize("rule", ["low_margin", "class_weighted"])
def test_fixed_rule_refines_the_requested_mean_fraction(segmenter, rule):
    bindings = "Model.policy_head=@FixedRule", f"FixedRule.score=@{rule}", "LOOK_SHARE=0.4"
    scores = rlseg.load(segmenter.run_directory.path, gin_params=bindings).evaluate(split="train")
    assert scores["look_share"] == pytest.approx(0.4, abs=0.1)


def test_exports_include_refinement(segmenter, tmp_path):
    saved_model = tf.saved_model.load(str(segmenter.export(tmp_path)))
    onnx_session = onnxruntime.InferenceSession(segmenter.export(tmp_path, "onnx") / "model.onnx")
    for batch in (
        [generate_sample(30)[0], generate_sample(31, 40)[0]],
        [generate_sample(32, 80, 401)[0][:250]],
    ):
        expected = np.stack([segmenter.predict(image).labels for image in batch])
        for actual in (
            saved_model(np.stack(batch))["labels"],
            *onnx_session.run(["labels"], {"images": batch}),
        ):
            foreground_mask = (expected | np.asarray(actual)) > 0
            assert foreground_mask.sum() > 100
            assert (expected == np.asarray(actual))[foreground_mask].mean() > 0.99


@pytest.mark.slow
@pytest.mark.skipif(not quantization.supports_transformers(), reason="needs onnxruntime 1.24.1")
def test_transformer_exports_in_int8(segmenter, tmp_path):
    output_directory = segmenter.export(tmp_path, "onnx_int8")
    scores = json.loads((output_directory / "int8_scores.json").read_bytes())
    assert scores["miou"] == pytest.approx(scores["float32_miou"], abs=0.02)
    assert b"MatMulNBits" in (output_directory / "model_int8.onnx").read_bytes()


def test_windows_and_mirroring_keep_refinements_aligned(segmenter):
    image, labels = generate_sample(33)
    bindings = "Protocol.window=48", "Protocol.mirror=True", "LOOK_SHARE=1"
    actual = rlseg.load(segmenter.run_directory.path, gin_params=bindings).predict(image).labels
    assert (actual & labels).sum() / (actual | labels).sum() > 0.7


def test_resume_keeps_automatic_settings_and_reproduces_weights(segmenter, large_data, tmp_path):
    run = shutil.copytree(segmenter.run_directory.path, tmp_path / "run")
    get_checkpoint_path(run).unlink()
    fit_custom(large_data, run)
    assert_same_weights(segmenter.run_directory.path, run)


@pytest.mark.parametrize(("size", "expected_scale"), [(100, 1), (12, 2.25), (3, 4)])
def test_resolution_scale_is_the_minimum_that_preserves_every_class(size, expected_scale):
    labels = np.zeros((400, 400), np.int16)
    for start in range(1, 400 - size, 2 * size + 1):
        labels[start : start + size] = 1
    assert (
        select_resolution_scale(ResizeConfig(100, 100), [labels], 3).resolution_scale
        == expected_scale
    )
    assert is_downscaled(ResizeConfig(100, 100), [labels.shape])
    assert not is_downscaled(ResizeConfig(768, 512), [labels.shape])


@pytest.mark.parametrize("seed", range(10))
def test_rotated_focused_crops_match_labels_and_include_the_rare_class(seed):
    labels = np.zeros((300, 400), np.int16)
    labels[:, 200:] = 1
    labels[40:52, 90:108] = 2
    augmentation = Augmentation(
        (20, 30), (1, 1), upright=False, focus=1, fit=ResizeConfig(200, 200, detail=2)
    )
    rng = np.random.default_rng(seed)
    image = Image.fromarray(CLASS_COLOURS[labels].astype(np.uint8))
    crops = [augmentation(image, labels, rng) for _ in range(12)]
    for crop, crop_labels in crops:
        assert (crop.argmax(-1) == crop_labels).all()
        assert PADDING not in crop_labels
    assert any(2 in crop_labels for _, crop_labels in crops)


def test_large_file_is_decoded_once(tmp_path, monkeypatch):
    for seed, split in enumerate(("train", "train", "val")):
        for subdirectory, array in zip(
            ("images", "masks"), generate_sample(seed, size=400), strict=True
        ):
            save_image(tmp_path / subdirectory / split / f"{seed}.png", array)
    dataset = DataSource(str(tmp_path)).load()
    read_pair = SampleReader.read_pair
    decoded_pairs = []

    def record_read(self, pair):
        decoded_pairs.append(pair)
        return read_pair(self, pair)

    monkeypatch.setattr(SampleReader, "read_pair", record_read)

    def read_examples(**options):
        augmentation = Augmentation(24, fit=ResizeConfig(100, 100))
        options |= {"augmentation": augmentation, "reuse": 4, "shrink_first": True}
        stream = TrainingStream(dataset.splits["train"], dataset.reader, **options)
        return [stream.get_example(position)[0] for position in range(24)]

    cached_examples = read_examples()
    assert len(decoded_pairs) == 2
    np.testing.assert_array_equal(read_examples(gigabytes=0), cached_examples)
