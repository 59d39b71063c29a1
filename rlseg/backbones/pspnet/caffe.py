"""The Caffe PSPNets, as TensorFlow checkpoints and as Keras weight files."""

import re
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

from rlseg.backbones.pretrained import Arrays, Pretrained
from rlseg.backbones.pspnet.translation import translate_checkpoint
from rlseg.utils.errors import UserError

_FIELDS = {
    "kernel": "kernel",
    "bias": "bias",
    "gamma": "scale",
    "beta": "shift",
    "moving_mean": "mean",
    "moving_variance": "variance",
}
_BLOCK_LAYERS = {
    "1x1_reduce": "conv1",
    "3x3": "conv2",
    "1x1_increase": "conv3",
    "1x1_proj": "shortcut",
}
_CLASSIFIER = {"conv5_4": "base/block", "conv6": "base/output"}
# Optimizer state, which is discarded.
_TRAINING_STATE = re.compile(r"global_step|beta\d_power|.*/(Momentum|Adam(_1)?)")


def read_tensorflow(prefix: Path) -> Pretrained:
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        arrays = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
        raise UserError(
            f"{prefix} cannot be read as a TensorFlow checkpoint, which needs its .index and "
            f".data files complete and in the same directory: {error}"
        ) from None
    return _translate(prefix, arrays)


def read_keras(path: Path) -> Pretrained:
    arrays = {}
    with h5py.File(path, "r", locking=False) as file:
        for layer, group in file.get("model_weights", file).items():
            for name in np.asarray(group.attrs.get("weight_names", []), "S").astype(str):
                field = name.rpartition("/")[2].partition(":")[0]
                arrays[f"{layer}/{field}"] = group[name][()]
    return _translate(path, arrays)


def _translate(path: Path, arrays: Arrays) -> Pretrained:
    return translate_checkpoint(
        path,
        arrays,
        _translate_name,
        family="Caffe",
        mean=(123.68, 116.779, 103.939),
        std=(1.0, 1.0, 1.0),
        bgr=True,
        stride_in_first_conv=True,
        gradual_dilation=False,
    )


def _translate_name(name: str) -> str | None:
    if _TRAINING_STATE.fullmatch(name):
        return None
    layer, _, field = name.rpartition("/")
    layer = layer.removesuffix("_bn")
    if stem := re.fullmatch(r"conv1_(\d)_3x3(_s2)?", layer):
        layer = f"backbone/stem{stem[1]}"
    elif branch := re.fullmatch(r"conv5_3_pool(\d)_conv", layer):
        layer = f"backbone/pyramid/bin{branch[1]}"
    elif block := re.fullmatch(rf"conv(\d)_(\d+)_({'|'.join(_BLOCK_LAYERS)})", layer):
        stage = int(block[1]) - 1
        block_index = int(block[2]) - 1
        layer = f"backbone/stage{stage}/block{block_index}/{_BLOCK_LAYERS[block[3]]}"
    return f"{_CLASSIFIER.get(layer, layer)}/{_FIELDS.get(field, field)}"
