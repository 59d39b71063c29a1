"""Tests DINOv2's attention windows, its fine-tuning, and which variants are downloaded."""

import functools
import http.server
import json
import threading

import gin
import numpy as np
import pytest
import tensorflow as tf

from rlseg.backbones.dinov2.network import DINOv2
from rlseg.backbones.dinov2.spec import TransformerSpec
from rlseg.backbones.dinov2.windows import WindowAxis, WindowLayout
from rlseg.data.pipeline import Batch
from rlseg.methods.ciss.reward import ContextReward
from rlseg.nn.scope import ComputeConfig
from rlseg.rl.objective import Objective
from rlseg.training.train_step import TrainStep
from tests.helpers import build_small_model, start_command, wait_for_exit


def build_random_model(frozen=True, onednn=False, avx2=False, **options):
    model = build_small_model(
        ComputeConfig(onednn=onednn, avx2=avx2),
        spec=TransformerSpec("DINOv2", 3, 64, 14, 5, registers=2),
        backbone=functools.partial(DINOv2, layers=(-2, -1), width=16, **options),
        backbone_lr_ratio=0 if frozen else 1,
    )
    rng = np.random.default_rng(0)
    for name, variable in model.variables.items():
        if "transformer" in name:
            variable.assign_add(rng.normal(0, 0.1, variable.shape).astype(np.float32))
    return model


def test_window_partition_round_trips_on_any_grid():
    for rows, columns, window in np.random.default_rng(0).integers(1, 30, (40, 3)).tolist():
        windows = WindowLayout(
            WindowAxis.from_length(rows, window), WindowAxis.from_length(columns, window)
        )
        grid = tf.reshape(tf.range(2 * rows * columns), [2, rows, columns, 1])
        partitioned = windows.partition_grid(grid)
        assert max(partitioned.shape[1:3]) <= window
        np.testing.assert_array_equal(
            windows.merge_windows(tf.reshape(partitioned, [len(partitioned), -1, 1])), grid
        )


@pytest.mark.parametrize(("onednn", "avx2"), [(False, False), (True, False), (True, True)])
def test_each_window_is_encoded_as_separate_image(onednn, avx2):
    images = np.random.default_rng(0).integers(0, 256, (2, 56, 84, 3), np.uint8)
    signature = [tf.TensorSpec([None, None, None, 3], tf.uint8)]
    (actual,) = tf.function(
        build_random_model(onednn=onednn, avx2=avx2, window=3).encode, signature
    )(images)
    (expected,) = build_random_model().encode(images[:, 28:, 42:])
    np.testing.assert_allclose(actual[:, 2:, 3:], expected, atol=1e-4)


@pytest.mark.parametrize(("tuned", "rates"), [(2, [0, 0.5, 1]), (None, [0.25, 0.5, 1])])
def test_fine_tuning_updates_last_layers_with_decaying_rates(tuned, rates):
    gin.parse_config(
        ["Optimizer.rule = @AdamW", "AdamW.epsilon = 1e-20", "backbone/Optimizer.lr_ratio = 0.1"]
    )
    model = build_random_model(
        frozen=False, onednn=True, tuned_layers=tuned, layer_decay=0.5, window=2
    )
    initial_values = {name: variable.numpy() for name, variable in model.variables.items()}
    rng = np.random.default_rng(0)
    keys = tf.zeros([1], tf.int64)
    images = rng.integers(0, 256, (1, 56, 56, 3), np.uint8)
    batch = Batch(images, rng.integers(0, 3, (1, 56, 56), np.int16), keys, keys)
    TrainStep(model, Objective(0, reward=ContextReward()), tf.distribute.get_strategy())(
        [batch], 0.01, 0, 1.0
    )

    def get_max_update(name):  # the magnitude of Adam's first update is its learning rate
        return np.abs(
            model.variables[f"backbone/{name}"] - initial_values[f"backbone/{name}"]
        ).max()

    actual = [get_max_update(f"transformer/layer{index}/widen/bias") / 0.001 for index in range(3)]
    assert actual == pytest.approx(rates, rel=0.02)
    assert get_max_update("transformer/patches/kernel") == 0
    assert get_max_update("neck/shift") == pytest.approx(0.01, rel=0.02)


def test_unsupported_variant_is_rejected_before_weights_download(data, tmp_path):
    requested_paths = []
    body = json.dumps({"architectures": ["Dinov2Model"], "use_swiglu_ffn": True})

    class HubHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_response(200)
            for header in ("ETag", "X-Repo-Commit"):
                self.send_header(header, "a" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        process = start_command(
            *("train", "--gin_file", "custom.gin", "--weights", "facebook/dinov2-giant"),
            *("--data_dir", data, "--run_dir", tmp_path / "run"),
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="0",
            NO_PROXY="127.0.0.1",
        )
        assert "SwiGLU" in wait_for_exit(process, status=2)
        hub.shutdown()
    assert any(path.endswith("config.json") for path in requested_paths)
    assert not any(path.endswith("safetensors") for path in requested_paths)
