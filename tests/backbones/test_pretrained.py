"""Tests checkpoints that the real libraries saved (see fixtures/make_checkpoints.py), and invalid ones."""

import functools
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file, save_file

import rlseg
from rlseg.backbones import torch_file
from rlseg.backbones.class_names import is_same_class_list
from rlseg.backbones.dinov2.network import DINOv2
from rlseg.backbones.pspnet.network import PSPNet
from rlseg.backbones.sources import read_pretrained
from rlseg.inference.predictor import InferenceConfig, Predictor
from rlseg.nn.scope import ComputeConfig
from rlseg.training.initial_weights import InitialWeights
from rlseg.utils.errors import UserError
from rlseg.utils.files import get_home_directory
from tests.helpers import (
    CHECKPOINTS,
    TINY_BINDINGS,
    build_small_model,
    read_checkpoint_weights,
    train_demo,
)

CHECKPOINT_DIRECTORY = Path(os.environ.get("RLSEG_TEST_CHECKPOINTS", CHECKPOINTS))


def restore_model(path, class_count=3, backbone=PSPNet):
    pretrained = read_pretrained(str(path))
    options = {"spec": pretrained.spec, "backbone": backbone, "warm_start": True}
    model = build_small_model(ComputeConfig(winograd=True, onednn=True), class_count, **options)
    return model, InitialWeights(str(path)).initialize_model(model, None)[1]


def save_model_directory(directory, checkpoint_name, prefixes=("",), config=None, shard_count=1):
    """Writes a checkpoint in `save_pretrained`'s layout, under a wrapper that has a task head."""
    state = {
        prefix + key: array.copy()
        for prefix in prefixes
        for key, array in load_file(CHECKPOINTS / checkpoint_name).items()
    }
    state["fc.weight"] = np.zeros((2, 3), np.float32)
    (directory / "config.json").write_text(json.dumps(config or {}))
    if shard_count == 1:
        save_file(state, directory / "model.safetensors")
        return
    weight_map = {key: f"model-{i % shard_count}.safetensors" for i, key in enumerate(state)}
    for file_name in set(weight_map.values()):
        save_file({k: state[k] for k in state if weight_map[k] == file_name}, directory / file_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("checkpoint_name", "prefix", "shard_count"),
    [
        ("dinov2.safetensors", "", 1),
        ("dinov2.safetensors", "dinov2.", 1),
        ("dinov2.safetensors", "module.backbone.", 3),
        ("dinov2_registers.safetensors", "dinov2_with_registers.", 1),
        ("timm18.safetensors", "", 1),
        ("timm18.safetensors", "timm_model.", 1),
    ],
)
def test_model_directory_equals_plain_checkpoint(tmp_path, checkpoint_name, prefix, shard_count):
    save_model_directory(tmp_path, checkpoint_name, [prefix], shard_count=shard_count)
    expected = InitialWeights(str(CHECKPOINTS / checkpoint_name))
    actual = InitialWeights(str(tmp_path))
    assert actual.resolve_spec(None, False) == expected.resolve_spec(None, False)
    assert actual.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("options", "deleted_file", "message"),
    [
        ({"prefixes": ("student.", "teacher.")}, None, "2 backbones"),
        ({"config": {"hidden_size": 64, "num_attention_heads": 2}}, None, "unsupported layers"),
        ({"config": {"backbone_config": {"hidden_act": "relu"}}}, None, "unsupported layers"),
        ({}, "model.safetensors", "has no model.safetensors"),
        ({"shard_count": 2}, "model-1.safetensors", "incomplete.*model-1"),
    ],
)
def test_invalid_model_directory_is_rejected(tmp_path, options, deleted_file, message):
    save_model_directory(tmp_path, "dinov2.safetensors", **options)
    if deleted_file:
        (tmp_path / deleted_file).unlink()
    with pytest.raises(UserError, match=message):
        InitialWeights(str(tmp_path)).resolve_spec(None)


def load_reference_cases(name):
    for seed, (size, expected) in enumerate(
        np.load((CHECKPOINT_DIRECTORY / name).with_suffix(".npz")).items()
    ):
        shape = (1, *map(int, size.split("x")), 3)
        yield np.random.RandomState(seed).randint(0, 256, shape, np.uint8), expected


@pytest.mark.parametrize("name", ["mmseg50_legacy.pth", "mmseg18_aligned.pth"])
def test_base_prediction_matches_mmsegmentation(name):
    predictor = Predictor(restore_model(CHECKPOINT_DIRECTORY / name)[0], InferenceConfig())
    for images, logits in load_reference_cases(name):
        actual = np.log(predictor(images[0]).probabilities)
        assert np.ptp(logits[0, ..., 0]) > 0.01
        np.testing.assert_allclose(actual, tf.nn.log_softmax(logits[0]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["timm18.safetensors", "timm50.safetensors"])
def test_features_match_timm(name):
    backbone = restore_model(CHECKPOINT_DIRECTORY / name)[0].backbone
    # Inference pads an image to a size of 8k + 1, but timm received it unpadded.
    backbone.geometry = type(backbone.geometry)(8, True)
    for images, features in load_reference_cases(name):
        np.testing.assert_allclose(backbone.encode(images, False)[0], features, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["dinov2.safetensors", "dinov2_registers.safetensors"])
def test_features_match_transformers(name):
    backbone = functools.partial(DINOv2, layers=(-1,))
    model, _ = restore_model(CHECKPOINT_DIRECTORY / name, backbone=backbone)
    for images, features in load_reference_cases(name):
        actual = tf.function(model.backbone.encode)(tf.constant(images), False)[0]
        np.testing.assert_allclose(actual, features, rtol=0, atol=1e-3)


def test_different_class_count_creates_and_reports_new_classifier():
    model, text = restore_model(CHECKPOINTS / "mmseg50_legacy.pth", class_count=5)
    assert "has 3 classes and the data has 5" in text
    assert not model.has_pretrained_classifier
    assert not model.get_trainable_variables("backbone")


def test_only_restored_weights_are_frozen():
    model, text = restore_model(CHECKPOINTS / "timm18.safetensors")
    assert "no pyramid" in text
    assert {name.split("/")[1] for name in model.get_trainable_variables("backbone")} == {"pyramid"}


@pytest.mark.parametrize(
    ("mutate_state", "message"),
    [
        (
            lambda state: state.pop("layer3.1.bn2.running_var"),
            "stage3/block1/conv2/variance is missing",
        ),
        (
            lambda state: state.update({"layer1.0.se.fc1.bias": np.ones(2)}),
            "se.fc1.bias is not a variable of the model",
        ),
        (lambda state: state.update({"layer2.1.bn1.bias": np.ones(9)}), r"has shape \(9,\)"),
        (lambda state: state.update({"bn1.bias": np.full(64, np.nan)}), "not finite"),
        (
            lambda state: [state.pop(n) for n in list(state) if "layer4.1" in n],
            "not a complete ResNet",
        ),
    ],
)
def test_partially_matching_checkpoint_is_rejected(tmp_path, mutate_state, message):
    state = load_file(CHECKPOINTS / "timm18.safetensors")
    mutate_state(state)
    save_file(state, tmp_path / "changed.safetensors")
    with pytest.raises(UserError, match=message):
        restore_model(tmp_path / "changed.safetensors")


@pytest.mark.parametrize(
    "name", ["mmseg50_legacy.pth", "mmseg18_aligned.pth", "timm18.safetensors"]
)
def test_truncated_file_is_reported_as_damaged(tmp_path, name):
    file_bytes = (CHECKPOINTS / name).read_bytes()
    for length in np.random.default_rng(0).integers(0, len(file_bytes), 8):
        (tmp_path / name).write_bytes(file_bytes[:length])
        with pytest.raises(UserError, match="damaged"):
            read_pretrained(str(tmp_path / name))


def write_zip_checkpoint(path, contents, storage=b""):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", contents)
        archive.writestr("archive/data/0", storage)
    return path


def test_pickle_executes_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    loaded = torch_file.load(
        write_zip_checkpoint(
            tmp_path / "x.pth", pickle.dumps({"hook": DirectoryCreator(), "epoch": 3})
        )
    )
    assert loaded["epoch"] == 3
    assert not (tmp_path / "made").exists()


def make_tensor_pickle(offset, shape, strides):
    def serialize(value):
        return pickle.dumps(value, 0)[:-1]

    storage = (
        b"("
        + serialize("storage")
        + b"ctorch\nFloatStorage\n"
        + b"".join(map(serialize, ("0", "cpu", 4)))
    )
    view_arguments = b"".join(map(serialize, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"tQ" + view_arguments + b"tR."


def test_out_of_bounds_tensor_is_rejected(tmp_path):
    def load(*view):
        values = np.arange(4, dtype="<f4").tobytes()
        return torch_file.load(
            write_zip_checkpoint(tmp_path / "x.pth", make_tensor_pickle(*view), values)
        )

    np.testing.assert_array_equal(load(0, (2, 2), (1, 2)), [[0, 2], [1, 3]])
    for view in [(1, (4,), (1,)), (0, (2,), (4,)), (3, (2,), (-1,)), (0, (10**9,), (0,))]:
        with pytest.raises(ValueError, match="outside its storage"):
            load(*view)


def test_local_weights_file_takes_precedence_over_download(tmp_path, monkeypatch):
    monkeypatch.setenv("RLSEG_HOME", str(tmp_path))
    (get_home_directory() / "weights").mkdir()
    (get_home_directory() / "weights/pspnet50_ade20k.npy").touch()
    with pytest.raises(UserError, match=r"is a pickle.*\.h5"):
        read_pretrained("pspnet50_ade20k")
    shutil.copy(
        CHECKPOINTS / "mmseg50_legacy.pth", get_home_directory() / "weights/pspnet50_ade20k.pth"
    )
    assert read_pretrained("pspnet50_ade20k").spec.family == "MMSegmentation"


def test_unknown_and_unreachable_weights_errors_suggest_fix():
    with pytest.raises(UserError, match="Did you mean pspnet50_ade20k"):
        read_pretrained("pspnet50_ade2k")
    with pytest.raises(UserError, match=r"save it as .*weights.not-a-resnet\.safetensors"):
        read_pretrained("timm/not-a-resnet")


@pytest.mark.parametrize("ratio", [0, 1])
def test_training_from_pspnet_with_batch_size_one(data, tmp_path, caplog, ratio):
    source = CHECKPOINTS / "mmseg18_aligned.pth"
    bindings = "PSPNet.stages=(4,)", "BATCH_SIZE=1", "MAX_STEPS=3", f"BACKBONE_LR_RATIO={ratio}"
    train_demo(
        data,
        tmp_path,
        *TINY_BINDINGS,
        *bindings,
        "EVAL_ROLLOUT_STEPS=0",
        flags=["--weights", source],
    )
    before = read_pretrained(str(source)).arrays
    after = read_checkpoint_weights(tmp_path)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "; pretrained " in caplog.text
    assert "base/output/kernel" in changed
    assert not changed & {"base/block/mean", "base/block/scale", "backbone/pyramid/bin1/mean"}
    backbone = {name for name in changed if name.startswith("backbone")}
    if ratio:
        assert backbone >= {"backbone/stem1/mean", "backbone/pyramid/bin1/kernel"}
    else:
        assert not backbone


ADE20K = ["wall", "bed", "windowpane", "chest of drawers", "television receiver", "crt screen"]


@pytest.mark.parametrize(
    ("checkpoint_names", "expected_match"),
    [
        (["Wall", "bed ", "windowpane, window", "chest_of_drawers", "tv", "CRT-screen"], True),
        (["bed", "wall", *ADE20K[2:]], False),
        (["road", "car", "sky", "tree", "person", "wall"], False),
    ],
)
def test_class_name_comparison_is_fuzzy(checkpoint_names, expected_match):
    assert is_same_class_list(checkpoint_names, ADE20K) == expected_match
    assert is_same_class_list(checkpoint_names, [f"class {index}" for index in range(6)])


@pytest.mark.parametrize(("names", "reused"), [("Ground,b é,sky ", True), ("cat,dog,fox", False)])
def test_classifier_for_different_classes_is_not_reused(data, tmp_path, caplog, names, reused):
    path = tmp_path / "named.pth"
    with (
        zipfile.ZipFile(CHECKPOINTS / "mmseg18_aligned.pth") as source_archive,
        zipfile.ZipFile(path, "w") as target_archive,
    ):
        meta = pickle.dumps("meta", 0)[:-1] + pickle.dumps({"CLASSES": names.split(",")}, 0)[:-1]
        for name in source_archive.namelist():
            contents = source_archive.read(name)
            target_archive.writestr(
                name, contents[:-1] + meta + b"s." if name.endswith(".pkl") else contents
            )
    bindings = "PSPNet.stages=(4,)", "MAX_STEPS=0", "VALIDATE_EVERY=0"
    train_demo(data, tmp_path / "run", *TINY_BINDINGS, *bindings, flags=["--weights", path])
    pretrained_bias = read_pretrained(str(path)).arrays["base/output/bias"]
    assert (
        np.array_equal(
            read_checkpoint_weights(tmp_path / "run")["base/output/bias"], pretrained_bias
        )
        == reused
    )
    assert ("is for other classes (cat, dog, fox)" in caplog.text) != reused
    assert rlseg.load(tmp_path / "run").model.has_pretrained_classifier == reused
