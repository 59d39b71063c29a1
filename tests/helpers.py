"""Constants and helpers shared by the tests. Importing this module does not import TensorFlow."""

import functools
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gin
import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
CHECKPOINTS = Path(__file__).parent / "fixtures" / "checkpoints"
# Tracing takes most of the suite's time, and the pyramids' branches are much of each graph.
SMALL_PYRAMID_BINDING = "PyramidPooling.bins=(2,)"
TINY_BINDINGS = (
    "CROP_SIZE=33",
    "BATCH_SIZE=2",
    "PRECISION='float32'",
    "Schedule.warmup_steps=2",
    SMALL_PYRAMID_BINDING,
)
# fast.gin on the tiny transformer, as arguments that follow demo.gin.
FAST_FLAGS = ("--gin_file", "fast.gin", "--weights", CHECKPOINTS / "dinov2.safetensors")
TINY_FAST_BINDINGS = (
    *TINY_BINDINGS,
    "CROP_SIZE=48",
    "DINOv2.layers=(-1,)",
    "DINOv2.width=32",
    "MAX_MINUTES=None",
)
# distill.gin without pretrained weights, and so without batch norm.
TINY_STUDENT_BINDINGS = (*TINY_BINDINGS, "WEIGHTS=None", "PSPNet.stages=(2,)")
CLASS_COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)])


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def write_pairs(image_directory, mask_directory, count, seed=0, mask_name="{}.png"):
    """Writes `count` images of 3x3 colour-coded blocks, and masks whose top rows are ignored."""
    rng = np.random.default_rng(seed)
    for directory in (image_directory, mask_directory):
        directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        height, width = rng.integers(30, 60, 2)
        labels = rng.permutation(9).reshape(3, 3) % 3
        labels = labels[np.arange(height) * 3 // height][:, np.arange(width) * 3 // width]
        image = CLASS_COLOURS[labels] + rng.integers(-30, 30, (height, width, 3))
        labels[: rng.integers(1, 12)] = 255
        save_image(image_directory / f"{seed}_{index}.png", image)
        save_image(mask_directory / mask_name.format(f"{seed}_{index}"), labels)


def save_image(path, array, dtype=np.uint8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = array if isinstance(array, Image.Image) else Image.fromarray(np.asarray(array, dtype))
    image.save(path, **options)
    return path


def make_gin_flags(*bindings):
    return [text for binding in bindings for text in ("--gin_param", binding)]


def make_train_arguments(data, run, *bindings, flags=()):
    return [
        "--gin_file",
        "demo.gin",
        *flags,
        "--data_dir",
        data,
        "--run_dir",
        run,
        *make_gin_flags(*bindings),
    ]


def call_command(name, *arguments):
    """Runs a command in this process, which avoids importing TensorFlow again."""
    importlib.import_module("rlseg.configurables")
    module = importlib.import_module(f"rlseg.{name}")
    return module.main(module.build_parser().parse_args(list(map(str, arguments))))


def train_demo(data, run, *bindings, flags=()):
    return call_command("train", *make_train_arguments(data, run, *bindings, flags=flags))


def stub_training_step(monkeypatch):
    """Replaces the update with one that changes no weight, so that no gradient is traced."""
    from rlseg.training.train_step import StepMetrics, TrainStep

    result = StepMetrics(True, 1.0, {"classification": 1.0}, {}, {}, {"train/accuracy": 0.5})
    monkeypatch.setattr(TrainStep, "__call__", lambda *_: result)


def start_command(name, *arguments, cwd=None, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", f"rlseg.{name}", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
    )


def wait_for_exit(process, status=0, timeout=300):
    """Returns the output of `process`, after asserting its exit status."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process, timeout=200):
    """Polls `condition`. Fails if `process` exits first, or after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_jsonl(path, split=None):
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return [record for record in records if split in (None, record["split"])]


def list_checkpoint_steps(run):
    return sorted(int(path.stem[5:]) for path in (run / "checkpoints").glob("step-*.npz"))


def get_checkpoint_path(run, step=None):
    if step is None:
        step = list_checkpoint_steps(run)[-1]
    return run / "checkpoints" / f"step-{step:08}.npz"


def read_checkpoint_weights(run, step=None):
    with np.load(get_checkpoint_path(run, step)) as archive:
        return {name: archive[name] for name in archive if name != "state"}


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_weights(expected_run, actual_run, tolerance=0.0):
    expected = read_checkpoint_weights(expected_run)
    actual = read_checkpoint_weights(actual_run)
    assert expected.keys() == actual.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=tolerance, atol=tolerance, err_msg=name
        )


def read_event_steps(directory):
    """Returns the steps at which each tag was written, from the raw event files."""
    import tensorflow as tf

    steps_by_tag = {}
    for path in sorted(directory.glob("events.out.tfevents.*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                steps_by_tag.setdefault(value.tag, []).append(event.step)
    return steps_by_tag


def build_small_model(compute_config=None, class_count=3, width=16, dropout=0.1, **options):
    from rlseg.backbones.pspnet.network import PSPNet
    from rlseg.methods.base_head import BaseHead
    from rlseg.methods.ciss.heads import ClassificationHead, PolicyHead
    from rlseg.model import Model
    from rlseg.nn.scope import ComputeConfig

    head_options = {"width": width, "dropout": dropout}
    components = {
        "backbone": functools.partial(PSPNet, depth=10, width=8, stages=(2, 3), output_stride=16),
        "base_head": functools.partial(BaseHead, **head_options),
        "classification_head": functools.partial(
            ClassificationHead, encoder_width=16, **head_options
        ),
        "policy_head": functools.partial(PolicyHead, encoder_width=16, **head_options),
        "warm_start": False,
    }
    spec = options.pop("spec", None)
    gin.parse_config([SMALL_PYRAMID_BINDING])
    return Model(spec, class_count, compute_config or ComputeConfig(), **components | options)
