"""Tests the inference path and the metrics."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

import rlseg
from rlseg.data.label_values import IGNORED
from rlseg.data.resize_config import ResizeConfig
from rlseg.evaluation import metrics
from rlseg.inference.predictor import InferenceConfig, Predictor
from rlseg.inference.sampling import resize_images
from rlseg.nn.resampling import Geometry
from tests.helpers import CLASS_COLOURS, build_small_model, save_image

LABELS = np.random.default_rng(0).integers(0, 3, (4, 5)).repeat(31, 0).repeat(37, 1)
IMAGE = CLASS_COLOURS[LABELS].astype(np.uint8)


@pytest.mark.parametrize(
    "inference_config",
    [
        InferenceConfig(0),
        InferenceConfig(0, window=50),
        InferenceConfig(0, most_pixels=3000),
        InferenceConfig(0, mirror=True, scales=(0.75, 1.5), window=70),
        InferenceConfig(0, fit=ResizeConfig(300, 200, enlarge_to=200)),
        InferenceConfig(0, fit=ResizeConfig(100, 100)),
    ],
)
def test_predictions_align_with_the_image(inference_config):
    """The stub network returns the colour under each cell, so any misalignment causes errors."""
    model = build_small_model()
    geometry = Geometry(2, True, 8)
    model.geometry = geometry
    predictor = Predictor(model, inference_config)
    predictor.network = lambda x: (
        geometry.pad(tf.constant(x))[:, ::2, ::2] / 40,
        tf.zeros([0, 99, 99]),
        None,
    )
    prediction = predictor(IMAGE)
    assert (prediction.labels == LABELS).mean() > 0.97
    np.testing.assert_allclose(prediction.probabilities.sum(-1), 1, rtol=1e-5)


def test_all_image_sizes_share_one_trace(trained_segmenter):
    predictor = trained_segmenter.predictor
    for height, width in [(1, 1), (7, 90), (33, 33), (64, 48)]:
        prediction = predictor(IMAGE[:height, :width], every_step=True)
        assert prediction.labels_by_step.shape == (3, height, width)
        assert prediction.uncertain.shape == (2, height, width)
    assert predictor.network.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("size", [(40, 50), (200, 300)])
def test_resize_matches_pillow(size):
    expected = Image.fromarray(IMAGE).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(
        resize_images(tf.constant(IMAGE[None]), *size)[0], expected, atol=1.5
    )


def test_scores_match_manual_calculation():
    counts = metrics.confusion_matrix(np.array([0, 0, 0, 1, IGNORED]), np.array([0, 0, 1, 1, 2]), 4)
    scores = metrics.compute_scores(counts[None], "abcd")
    assert scores["class_iou"] == {"a": 2 / 3, "b": 1 / 2, "c": None, "d": None}
    assert scores["miou"] == pytest.approx(7 / 12)
    assert scores["miou_all_classes"] == pytest.approx(7 / 24)
    assert scores["pixel_accuracy"] == 3 / 4
    assert scores["mean_class_accuracy"] == pytest.approx(5 / 6)


def test_boundary_iou_equals_its_definition_by_erosion():
    predicted = np.roll(LABELS, (2, -3), (0, 1))
    radius = round(0.02 * np.hypot(*LABELS.shape))
    ious = []
    for index in range(3):
        masks = index == LABELS, predicted == index
        true_band, predicted_band = (
            mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), radius) for mask in masks
        )
        ious.append((true_band & predicted_band).sum() / (true_band | predicted_band).sum())
    counts = metrics.count_boundary_pixels(LABELS.astype(np.int16), predicted, 3)
    assert metrics.boundary_iou(counts) == pytest.approx(np.mean(ious))


def test_predict_accepts_paths_pil_images_and_arrays(trained, trained_segmenter, tmp_path):
    import gin

    gin.bind_parameter("%CALLER_MACRO", object)
    rlseg.load(trained)
    assert gin.query_parameter("%CALLER_MACRO") is object
    segmenter = trained_segmenter
    assert segmenter.class_names == ["ground", '<b>&"é', "sky"]
    image = IMAGE[15:60, 20:70]
    path = save_image(tmp_path / "a.png", image)
    expected = segmenter.predict(image)
    assert (expected.labels == LABELS[15:60, 20:70]).mean() > 0.7
    np.testing.assert_array_equal(expected.probabilities.argmax(-1), expected.labels)
    for source in (
        path,
        str(path),
        Image.fromarray(image).convert("RGBA"),
        image.astype(np.uint16) * 257,
    ):
        np.testing.assert_array_equal(segmenter.predict(source).labels, expected.labels)
    with pytest.raises(rlseg.UserError, match="must be uint8"):
        segmenter.predict(image / 255)
    with pytest.raises(rlseg.UserError, match="another network"):
        rlseg.load(trained, gin_params=["BaseHead.width=8"])
