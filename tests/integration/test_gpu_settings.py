"""Tests the GPU code paths that can be checked without a GPU."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf

from rlseg.nn.precision import resolve_compute_config
from rlseg.training import devices, train_step
from rlseg.utils import gpu_compatibility, tensorflow_setup
from rlseg.utils.errors import UserError
from tests.helpers import ROOT, TINY_BINDINGS, mark_slow, train_demo
from tests.integration.gpu_settings import RECIPES

# One recipe for each method's rollout, and then the others. The student's teacher is "custom".
ROLLOUT_RECIPES = ["custom", "large", "ade20k"]
OVERLAY_RECIPES = ["custom", "distill", "best", "student"]
RECIPE_GROUPS = [
    ROLLOUT_RECIPES,
    mark_slow(OVERLAY_RECIPES),
    mark_slow([name for name in RECIPES if name not in ROLLOUT_RECIPES + OVERLAY_RECIPES]),
]


def test_recipes_cover_every_shipped_gin_file():
    covered_files = {name for files, *_ in RECIPES.values() for name in files}
    # The recipes include these files.
    covered_files |= {"common.gin", "small.gin", "short_runs.gin", "large_images.gin", "best.gin"}
    assert covered_files == {path.name for path in (ROOT / "gin").glob("*.gin")}


@pytest.mark.parametrize("recipes", RECIPE_GROUPS, ids="+".join)
def test_recipes_train_validate_resume_and_predict_on_two_devices(data, tmp_path, recipes):
    command = [sys.executable, "-m", "tests.integration.gpu_settings", data, tmp_path, *recipes]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Training on 2 CPU devices") == 2 * len(recipes)
    assert result.stdout.count("Resuming") == len(recipes)


def test_gpu_workers_use_nccl():
    for device, expected in (("/GPU:0", "NCCL"), ("/CPU:0", "RING")):
        assert devices.create_communication_options([device], 1).implementation.name == expected


def test_local_error_is_not_reported_as_a_lost_worker(data, tmp_path, monkeypatch):
    def raise_local_error(self, *arguments):
        local_devices.worker_count = 2
        raise tf.errors.InvalidArgumentError(None, None, "local failure")

    local_devices = devices.Devices()
    monkeypatch.setattr("rlseg.training.session.Devices", lambda: local_devices)
    monkeypatch.setattr(train_step.TrainStep, "__call__", raise_local_error)
    with pytest.raises(tf.errors.InvalidArgumentError, match="local failure"):
        train_demo(data, tmp_path, *TINY_BINDINGS)


def test_float32_disables_tensor_float_32():
    tf.config.experimental.enable_tensor_float_32_execution(True)
    resolve_compute_config("float32")
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize(
    ("cpu_features", "dtype"), [({"avx512_bf16"}, "bfloat16"), ({"avx2"}, "float32")]
)
def test_cpu_features_determine_the_precision(monkeypatch, cpu_features, dtype):
    monkeypatch.setattr("rlseg.nn.precision._get_cpu_features", lambda: cpu_features)
    assert resolve_compute_config().dtype == dtype


def check_fake_gpu(capability, cudnn_version, tmp_path, monkeypatch):
    metadata_path = tmp_path / f"nvidia_cudnn_cu12-{cudnn_version}.dist-info/METADATA"
    metadata_path.parent.mkdir()
    metadata_path.write_text(f"Name: nvidia-cudnn-cu12\nVersion: {cudnn_version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    gpu_details = {"device_name": "Test GPU", "compute_capability": capability}
    gpu_compatibility.check_gpus([gpu_details], tf.sysconfig.get_include())


def test_gpu_unsupported_by_cudnn_raises_with_the_version_pin(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r'Test GPU .* 7\.0.*"nvidia-cudnn-cu12<9\.11"'):
        check_fake_gpu((7, 0), "9.11.0.98", tmp_path, monkeypatch)


@pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this build lists no compute capabilities"
)
@pytest.mark.parametrize(
    ("capability", "expects_warning"), [((7, 0), False), ((8, 6), False), ((99, 0), True)]
)
def test_gpu_newer_than_the_build_logs_a_warning(
    tmp_path, monkeypatch, caplog, capability, expects_warning
):
    check_fake_gpu(capability, "9.10.2.21", tmp_path, monkeypatch)
    assert ("has no code for Test GPU" in caplog.text) == expects_warning


def test_stderr_suppression_forwards_only_the_ptx_warning(caplog):
    with tensorflow_setup._suppress_stderr():
        os.write(
            2, b"oneDNN is on\nCUDA kernels will be jit-compiled from PTX, which could take long\n"
        )
    assert caplog.messages == ["CUDA kernels will be jit-compiled from PTX, which could take long"]
