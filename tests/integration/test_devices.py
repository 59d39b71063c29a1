"""Tests that results do not depend on how a global batch is sharded over devices and workers."""

import json
import os
import socket
import sys
from contextlib import ExitStack

import pytest

from rlseg.training import devices
from rlseg.utils import gpu_compatibility
from rlseg.utils.errors import UserError
from tests.helpers import (
    CHECKPOINTS,
    FAST_FLAGS,
    TINY_BINDINGS,
    TINY_FAST_BINDINGS,
    TINY_STUDENT_BINDINGS,
    assert_same_weights,
    list_checkpoint_steps,
    make_train_arguments,
    mark_slow,
    read_jsonl,
    start_command,
    train_demo,
    wait_for_exit,
    wait_until,
)

# SGD, because Adam would amplify rounding errors in near-zero gradients.
SHORT_RUN_BINDINGS = (
    "MAX_STEPS=3",
    "LOG_EVERY=1",
    "Optimizer.rule=@SGD",
    "SGD.momentum=0.9",
    "Optimizer.clip_norm=1",
)
RECIPES = {
    "demo": ((*TINY_BINDINGS, *SHORT_RUN_BINDINGS, "EVAL_ROLLOUT_STEPS=0"), ()),
    "fast": ((*TINY_FAST_BINDINGS, *SHORT_RUN_BINDINGS, "EVAL_ROLLOUT_STEPS=1"), FAST_FLAGS),
    "student": ((*TINY_STUDENT_BINDINGS, *SHORT_RUN_BINDINGS, "EVAL_ROLLOUT_STEPS=0"), ()),
    "batch norm": (
        (*TINY_BINDINGS, *SHORT_RUN_BINDINGS, "ROLLOUT_STEPS=0", "PSPNet.stages=(1,)"),
        ("--weights", CHECKPOINTS / "timm18.safetensors"),
    ),
}
# RLSEG_TEST_DEVICES=8 also tests accumulation and multiple workers on more recipes.
DEVICE_COUNT = int(os.environ.get("RLSEG_TEST_DEVICES", 2))


def start_workers(arguments):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
    return [start_command("train", *arguments, TF_CONFIG=json.dumps(task)) for task in tasks]


@pytest.mark.parametrize(
    "recipe", [mark_slow(name) if name in ("demo", "student") else name for name in RECIPES]
)
def test_result_is_independent_of_sharding(data, tmp_path, recipe, request):
    bindings, flags = RECIPES[recipe]
    if recipe == "student":
        flags = "--gin_file", "distill.gin", "--teacher", request.getfixturevalue("trained")
    request.getfixturevalue("grappler")  # after `trained`, which is always trained without it

    def make_arguments(name, *extra_bindings):
        return make_train_arguments(data, tmp_path / name, *bindings, *extra_bindings, flags=flags)

    train_demo(data, tmp_path / "one", *bindings, "BATCH_SIZE=8", flags=flags)
    sharding = f"BATCH_SIZE={8 // DEVICE_COUNT}", f"NUM_DEVICES={DEVICE_COUNT}"
    wait_for_exit(start_command("train", *make_arguments("logical", *sharding)))
    if recipe == "fast" or (DEVICE_COUNT > 2 and recipe != "batch norm"):
        train_demo(
            data, tmp_path / "accumulated", *bindings, "BATCH_SIZE=2", "ACCUMULATE=4", flags=flags
        )
        for worker in start_workers(make_arguments("workers", "BATCH_SIZE=4")):
            wait_for_exit(worker)
    expected = read_jsonl(tmp_path / "one/metrics.jsonl")
    for run in tmp_path.iterdir():
        assert_same_weights(tmp_path / "one", run, 1e-4)
        *training, validation = read_jsonl(run / "metrics.jsonl")
        expected_losses = [record["loss"] for record in expected[:-1]]
        assert [record["loss"] for record in training] == pytest.approx(expected_losses, rel=1e-5)
        assert validation["pixel_accuracy"] == pytest.approx(
            expected[-1]["pixel_accuracy"], abs=1e-3
        )


@pytest.mark.slow
def test_worker_failure_stops_the_chief_and_both_resume(data, tmp_path):
    bindings = (
        *TINY_BINDINGS,
        "ROLLOUT_STEPS=0",
        "CHECKPOINT_EVERY=5",
        "VALIDATE_EVERY=0",
        "LOG_EVERY=1",
    )
    chief, other_worker = start_workers(make_train_arguments(data, tmp_path, *bindings))
    wait_until(lambda: list_checkpoint_steps(tmp_path), chief)
    other_worker.kill()
    other_worker.communicate()
    assert "Lost another worker" in wait_for_exit(chief, status=2, timeout=90)
    last_step = list_checkpoint_steps(tmp_path)[-1]
    for worker in start_workers(
        make_train_arguments(data, tmp_path, *bindings, f"MAX_STEPS={last_step + 2}")
    ):
        assert f"from step {last_step}" in wait_for_exit(worker)
    logged_steps = [record["step"] for record in read_jsonl(tmp_path / "metrics.jsonl")]
    assert logged_steps == list(range(1, last_step + 3))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a process SIGTERM")
def test_sigterm_to_one_worker_makes_both_stop_and_save(data, tmp_path):
    bindings = (
        *TINY_BINDINGS,
        "ROLLOUT_STEPS=0",
        "CHECKPOINT_EVERY=0",
        "VALIDATE_EVERY=0",
        "LOG_EVERY=1",
    )
    chief, other_worker = start_workers(make_train_arguments(data, tmp_path, *bindings))
    wait_until((tmp_path / "metrics.jsonl").exists, chief)
    other_worker.terminate()
    for worker in (chief, other_worker):
        wait_for_exit(worker, status=143)
    assert list_checkpoint_steps(tmp_path) == [read_jsonl(tmp_path / "metrics.jsonl")[-1]["step"]]


def test_device_count_above_gpu_count_raises(monkeypatch):
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda device_type: ["GPU:0"])
    with pytest.raises(UserError, match="NUM_DEVICES is 2, but TensorFlow detects only 1"):
        devices.Devices(2)


@pytest.mark.skipif(sys.platform == "win32", reason="the fake nvidia-smi is a shell script")
def test_gpu_invisible_to_tensorflow_logs_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    gpu_compatibility.warn_if_gpu_unused()
    assert not caplog.text
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    gpu_compatibility.warn_if_gpu_unused()
    assert "NVIDIA T4" in caplog.text
    assert ".[gpu]" in caplog.text
