"""Trains, resumes and predicts with each recipe under GPU settings, on two logical devices.

test_gpu_settings.py runs this as a subprocess, because devices are fixed once TensorFlow starts.
"""

import os
import sys
from pathlib import Path

import numpy as np

import rlseg
from tests.helpers import (
    CHECKPOINTS,
    SMALL_PYRAMID_BINDING,
    build_small_model,
    list_checkpoint_steps,
    read_jsonl,
)

GPU_BINDINGS = (
    "NUM_DEVICES=2",
    "arithmetic.xla=True",
    "BATCH_SIZE=1",
    "CROP_SIZE=36",
    "MAX_MINUTES=None",
)
# These replace the published data sets' layouts and class tables, which are tested separately.
DATA_BINDINGS = (
    *("DataSource.table=None", "DataSource.ignore=[]", "DataSource.void=[255]"),
    *("Layout.images='images/{split}'", "Layout.masks='masks/{split}'"),
    *("Layout.image_suffix=''", "Layout.mask_suffix=''", "Fit.enlarge_to=1"),
)
NARROW_MODEL_BINDINGS = (
    SMALL_PYRAMID_BINDING,
    *(f"{head}.width=16" for head in ("BaseHead", "ClassificationHead", "PolicyHead", "DINOv2")),
    *("ClassificationHead.encoder_width=16", "PolicyHead.encoder_width=16", "DINOv2.layers=(-1,)"),
)
# name: (gin files, weights, precision, extra bindings)
RECIPES = {
    "custom": (["custom.gin"], "dinov2.safetensors", "bfloat16", ()),
    "distill": (
        ["custom.gin", "distill.gin"],
        "timm18.safetensors",
        "bfloat16",
        ["PSPNet.stages=(1,)", "Ending.report=False"],
    ),
    "fast": (["camvid.gin", "fast.gin"], "dinov2.safetensors", "float16", ()),
    "large": (
        ["custom.gin"],
        "dinov2.safetensors",
        "bfloat16",
        ["LOOK_DETAIL=1.5", "SourceLook.widths=(8,8,8)", "Ending.report=False"],
    ),
    "best": (["best_ade20k.gin"], "dinov2_registers.safetensors", "float16", ()),
    "student": (
        ["demo.gin", "student.gin"],
        "timm18.safetensors",
        "float16",
        ["PSPNet.stages=(1,)"],
    ),
    "camvid": (["camvid.gin"], "timm18.safetensors", "bfloat16", ["PSPNet.stages=(1,)"]),
    "demo": (["demo.gin"], None, "bfloat16", ["PSPNet.stages=(1,)"]),
    "ade20k": (["ade20k.gin"], "mmseg18_aligned.pth", "bfloat16", ()),
    "cityscapes": (["cityscapes.gin"], "mmseg18_aligned.pth", "bfloat16", ()),
    "pascal_context": (["pascal_context.gin"], "mmseg18_aligned.pth", "bfloat16", ()),
}


def check_recipe_lifecycle(name, data, runs_directory):
    gin_files, weights, precision, extra_bindings = RECIPES[name]
    bindings = [
        *GPU_BINDINGS,
        *DATA_BINDINGS,
        *NARROW_MODEL_BINDINGS,
        *extra_bindings,
        "EVAL_ROLLOUT_STEPS=1",
    ]
    # Compilation is slow, so by default each method's rollout is compiled for one recipe, and only
    # one recipe trains both before and after resuming. RLSEG_TEST_RECIPES=full does both for all.
    is_full_test = os.environ.get("RLSEG_TEST_RECIPES") == "full"
    resume_step = 1 if is_full_test or name == "student" else 0
    if not is_full_test and name not in ("custom", "large", "ade20k"):
        bindings.append("ROLLOUT_STEPS=0")
    for limits in ([f"MAX_STEPS={resume_step}", "VALIDATE_EVERY=0"], ["MAX_STEPS=2"]):
        segmenter = rlseg.fit(
            gin_files,
            gin_params=[*bindings, f"PRECISION={precision}", *limits],
            data_dir=data,
            weights=weights and CHECKPOINTS / weights,
            teacher=runs_directory / "custom" if name == "distill" else None,
            run_dir=runs_directory / name,
        )
    *_, training, validation = read_jsonl(runs_directory / name / "metrics.jsonl")
    assert list_checkpoint_steps(runs_directory / name) == [resume_step, 2]
    assert training["gradient_norm/base"] > 0
    assert validation["pixel_accuracy"] > 0
    assert segmenter.predict(np.zeros((20, 30, 3), np.uint8)).labels.shape == (20, 30)


def check_per_device_weights():
    import tensorflow as tf

    from rlseg.data.labels.classes import Classes
    from rlseg.data.pipeline import Batch
    from rlseg.data.sample_reader import SampleReader
    from rlseg.inference.predictor import InferenceConfig
    from rlseg.training.devices import Devices
    from rlseg.training.feature_cache import FeatureCache
    from rlseg.training.validator import Validator

    devices = Devices(2)
    with devices.strategy.scope():
        model = build_small_model()
    for index, replica_bias in enumerate(model.base.output.bias.values):
        replica_bias.assign(100 * tf.one_hot(index, 3))
    image = np.zeros((17, 17, 3), np.uint8)
    reader = SampleReader(Classes([0, 1, 2], [0, 1, 2], [0, 1, 2], []))
    predictors = Validator(model, InferenceConfig(0), [], reader, devices).predictors
    assert [np.unique(predictor(image).labels).tolist() for predictor in predictors] == [[0], [1]]

    def read_bias(images):
        return [model.base.output.bias[None] + 0.0]

    cache = FeatureCache("encoded", read_bias, devices, True, 9, batch_size=1)
    batch = devices.strategy.experimental_distribute_values_from_function(
        lambda context: Batch(
            tf.constant(image[None]), 0, 0, tf.constant([context.replica_id_in_sync_group])
        )
    )
    shards = devices.strategy.experimental_local_results(cache.attach_features([batch])[0])
    assert [int(np.argmax(shard.encoded[0])) for shard in shards] == [0, 1]
    assert [cache.entries[view][0].device[-5:] for view in (0, 1)] == ["CPU:0", "CPU:1"]


if __name__ == "__main__":
    for recipe in sys.argv[3:]:
        check_recipe_lifecycle(recipe, *map(Path, sys.argv[1:3]))
    check_per_device_weights()
