"""Compares each optimized operation with its reference definition, on seeded random shapes."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from rlseg.losses.resized import resized_cross_entropy
from rlseg.nn import winograd
from rlseg.nn.feature_stack import StackConv
from rlseg.nn.layers import Conv
from rlseg.nn.norms import GroupNorm
from rlseg.nn.resampling import pool, resize
from rlseg.nn.rng import StatelessRng, dropout
from rlseg.nn.scope import ComputeConfig, Scope

pytestmark = pytest.mark.usefixtures("grappler")


def resize_reference(x, size, aligned):
    return tf.raw_ops.ResizeBilinear(
        images=x, size=size, align_corners=aligned, half_pixel_centers=not aligned
    )


def make_random_map(rng, channels, max_size=20):
    return tf.constant(
        rng.standard_normal((2, *rng.integers(1, max_size, 2), channels), np.float32)
    )


@pytest.mark.parametrize("seed", range(9))
def test_winograd_equals_convolution(seed):
    rng = np.random.default_rng(seed)
    dilation = (1, 2, 4)[seed % 3]
    x = make_random_map(rng, 5)
    kernel = tf.constant(rng.standard_normal((3, 3, 5, 7), np.float32))
    expected = tf.nn.convolution(x, kernel, padding="SAME", dilations=dilation)
    signature = [tf.TensorSpec([None, None, None, 5])]
    convolve_dynamic = tf.function(
        lambda x: winograd.convolve(x, kernel, dilation), signature, autograph=False
    )
    np.testing.assert_allclose(winograd.convolve(x, kernel, dilation), expected, atol=1e-4)
    np.testing.assert_allclose(convolve_dynamic(x), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 2)]
)
def test_avx2_convolution_of_single_image_equals_default(size, stride, dilation):
    x = make_random_map(np.random.default_rng(size + stride), 5)[:1]
    expected, actual = (
        Conv(Scope(0, ComputeConfig(avx2=avx2)), size, 5, 7, stride=stride, dilation=dilation)(x)
        for avx2 in (False, True)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_avx2_convolution_of_single_image_avoids_reference_kernel():
    program = """
import tensorflow as tf
from rlseg.nn.layers import Conv
from rlseg.nn.scope import ComputeConfig, Scope
conv = Conv(Scope(0, ComputeConfig(avx2=True)), 3, 16, 16)
tf.function(conv.__call__, [tf.TensorSpec([None, None, None, 16])])(tf.ones([1, 9, 9, 16]))
"""
    environment = {
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ONEDNN_VERBOSE": "1",
    }
    log = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment)
    if b"isa:Intel AVX2" not in log:
        pytest.skip("needs an x86 processor")
    assert b"convolution," in log
    assert b"convolution,ref" not in log


def test_winograd_bfloat16_error_is_below_two_percent():
    conv = Conv(Scope(0, ComputeConfig(tf.bfloat16, winograd=True)), 3, 130, 130)
    x = tf.cast(make_random_map(np.random.default_rng(0), 130), tf.bfloat16)
    expected = tf.nn.conv2d(tf.cast(x, tf.float32), conv.kernel, 1, "SAME")
    actual = conv(x)
    assert actual.dtype == tf.bfloat16
    assert tf.norm(tf.cast(actual, tf.float32) - expected) < 0.02 * tf.norm(expected)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_stack_convolution_equals_resize_concatenate_convolve(seed, aligned):
    rng = np.random.default_rng(seed)
    stack = [make_random_map(rng, 3), make_random_map(rng, 2, 7), make_random_map(rng, 4, 3)]
    conv = StackConv(Scope(seed), [3, 2, 4], 5, aligned, 9)
    size = stack[0].shape[1:3]
    concatenated = tf.concat([resize_reference(x, size, aligned) for x in stack], -1)
    kernel = tf.concat([map_conv.kernel for map_conv in conv.convs], 2)
    np.testing.assert_allclose(
        conv(stack), tf.nn.conv2d(concatenated, kernel, 1, "SAME"), atol=1e-5
    )
    np.testing.assert_allclose(resize(stack[1], *size, aligned), concatenated[..., 3:5], atol=1e-5)


def test_adaptive_pooling_overlaps_where_the_grid_does_not_divide():
    x = tf.reshape(tf.range(5.0), [1, 1, 5, 1])
    thirds, global_mean = pool(x, (3, 1))
    np.testing.assert_allclose(thirds[0, :, :, 0], [[0.5, 2, 3.5]] * 3, rtol=1e-6)
    assert float(global_mean[0, 0, 0, 0]) == pytest.approx(2)


def test_rng_depends_on_example_and_not_on_batch():
    def draw(keys, stream_name="a", step=0):
        return (
            StatelessRng(tf.constant(keys, tf.int64), step)
            .uniform(stream_name, (len(keys), 50))
            .numpy()
        )

    np.testing.assert_array_equal(draw([7, 8])[1], draw([8])[0])
    for other in (draw([7]), draw([8], "b"), draw([8], step=1)):
        assert not np.isin(other, draw([8])).any()


def test_dropout_preserves_mean():
    dropped = dropout(
        tf.ones([1, 100_000]), 0.1, StatelessRng(tf.constant([3], tf.int64)), "a"
    ).numpy()
    assert (dropped == 0).mean() == pytest.approx(0.1, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("max_band_elements", [2**22, 500, 1])
@pytest.mark.parametrize("seed", range(4))
def test_banded_cross_entropy_equals_reference(seed, max_band_elements, monkeypatch):
    monkeypatch.setattr("rlseg.losses.resized.MAX_BAND_ELEMENTS", max_band_elements)
    rng = np.random.default_rng(seed)
    aligned = bool(seed % 2)
    logits = 5 * make_random_map(rng, 4, 6)
    size = rng.integers(6, 20, 2) if seed else logits.shape[1:3]
    labels = tf.constant(rng.integers(0, 4, (2, *size), np.int32))
    weights = tf.constant(rng.random((2, *size), np.float32))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        actual = 3 * resized_cross_entropy(logits, labels, weights, aligned)
        resized = resize_reference(logits, size, aligned)
        pixel_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, resized)
        expected = 3 * tf.reduce_sum(weights * pixel_losses)
    assert float(actual) == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(*(tape.gradient(x, logits) for x in (actual, expected)), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_group_norm_and_custom_gradient_equal_reference(seed):
    rng = np.random.default_rng(seed)
    norm = GroupNorm(Scope(), 48)
    x = make_random_map(rng, 48) + 3
    dy = tf.constant(rng.standard_normal(x.shape, np.float32))
    for variable in (norm.scale, norm.bias):
        variable.assign(rng.standard_normal(48, np.float32))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        groups = tf.reshape(x, [*x.shape[:3], 3, 16])
        mean, variance = tf.nn.moments(groups, [1, 2, 4], keepdims=True)
        normalized = tf.reshape((groups - mean) / tf.sqrt(variance + 1e-5), x.shape)
        outputs = norm(x), normalized * norm.scale + norm.bias
    actual, expected = ([y, *tape.gradient(y, [x, norm.scale, norm.bias], dy)] for y in outputs)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)
