"""Tests channel slicing, distillation losses, and training on unlabelled images."""

import functools
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import rlseg
from rlseg.backbones.pspnet.network import PSPNet
from rlseg.backbones.sources import read_pretrained
from rlseg.data.label_values import IGNORED, PADDING
from rlseg.data.sample_reader import SampleReader
from rlseg.data.stream import TrainingStream
from rlseg.losses.distillation import Distillation, TeacherOutputs, compute_imitation_mask
from rlseg.nn.scope import Scope
from rlseg.parts import Mode
from rlseg.rl.rollout import Rollout
from rlseg.targets import Targets
from rlseg.training.restore import restore_pretrained
from rlseg.training.teacher import Teacher, compute_teacher_outputs
from rlseg.utils.errors import UserError
from tests.helpers import (
    CHECKPOINTS,
    TINY_BINDINGS,
    TINY_STUDENT_BINDINGS,
    assert_same_weights,
    build_small_model,
    call_command,
    get_checkpoint_path,
    read_checkpoint_weights,
    read_file_contents,
    read_jsonl,
    save_image,
    train_demo,
    write_pairs,
)


def make_teacher_flags(teacher, *extra_flags):
    return "--gin_file", "distill.gin", "--teacher", teacher, *extra_flags


@pytest.mark.parametrize("file_name", ["timm18.safetensors", "mmseg50_legacy.pth"])
def test_narrow_backbone_is_initialized_from_channel_slice(file_name):
    pretrained = read_pretrained(str(CHECKPOINTS / file_name))
    narrow_backbone = functools.partial(PSPNet, width_multiplier=0.5)
    model = build_small_model(spec=pretrained.spec, backbone=narrow_backbone, backbone_lr_ratio=1)
    restore_pretrained(model, pretrained)
    name = "backbone/stage2/block0/conv2/kernel"
    full_kernel = pretrained.arrays[name]
    assert model.variables[name].shape == (
        3,
        3,
        full_kernel.shape[2] // 2,
        full_kernel.shape[3] // 2,
    )
    assert np.isin(model.variables[name], full_kernel).all()
    with pytest.raises(UserError, match="must be fine-tuned"):
        restore_pretrained(
            build_small_model(spec=pretrained.spec, backbone=narrow_backbone), pretrained
        )


@pytest.mark.parametrize("file_name", ["timm18.safetensors", "mmseg50_legacy.pth"])
def test_slicing_away_dead_channels_preserves_outputs(file_name):
    pretrained = read_pretrained(str(CHECKPOINTS / file_name))
    outputs = []
    for name, array in pretrained.arrays.items():
        if name.endswith(("scale", "shift")):
            pretrained.arrays[name] = array * (np.arange(len(array)) % 2).astype(np.float32)
    for multiplier in (1, 0.5):
        backbone = functools.partial(PSPNet, width_multiplier=multiplier)
        model = build_small_model(spec=pretrained.spec, backbone=backbone, backbone_lr_ratio=1)
        restore_pretrained(model, pretrained)
        outputs += model.backbone.encode(tf.random.stateless_normal([1, 33, 33, 3], (0, 0)), False)
    assert np.any(outputs[1])
    np.testing.assert_allclose(outputs[1], outputs[0][..., 1::2], atol=1e-5)


def test_imitation_mask_covers_boundaries_and_uncertain_cells():
    # Cells: inside a class, both neighbours of a boundary, inside, uncertain, then a boundary that
    # the teacher predicts in an unlabelled region, and padding.
    labels = tf.constant([[[0, 0, 1, 1, 1, 1, IGNORED, IGNORED, PADDING]]])
    predicted = tf.one_hot([[[2, 2, 2, 2, 2, 2, 1, 0, 0]]], 3)
    teacher_outputs = TeacherOutputs(predicted, None, tf.constant([[[1, 1, 1, 1, 0, 1, 1, 1, 0]]]))
    targets = Targets(None, labels, tf.cast(labels != PADDING, tf.float32), None)
    assert compute_imitation_mask(teacher_outputs, targets).numpy().tolist() == [
        [[0, 1, 1, 0, 1, 0, 1, 1, 0]]
    ]


def test_loss_is_zero_for_matching_student_and_for_padding():
    teacher = build_small_model()
    images = tf.random.stateless_uniform([1, 33, 49, 3], (0, 0), 0, 255)
    distillation = Distillation(Scope(), teacher.head_spec, teacher.head_spec)
    teacher_outputs = compute_teacher_outputs(teacher, images, 2)
    features = Rollout(teacher, Mode.TEACHING).compute_features(images)

    def compute_losses(logits, label):
        return distillation(features, logits, teacher_outputs, tf.fill([1, 33, 49], label))

    assert float(compute_losses(teacher_outputs.logits + 3, IGNORED)["teacher"]) == pytest.approx(
        0, abs=1e-2
    )
    assert (
        float(compute_losses(teacher_outputs.logits + tf.one_hot(0, 3, 3.0), IGNORED)["teacher"])
        > 1000
    )
    assert float(compute_losses(-teacher_outputs.logits, 0)["teacher"]) > 0.1
    assert not any(
        map(float, compute_losses(teacher_outputs.logits + tf.one_hot(0, 3, 3.0), PADDING).values())
    )


def test_student_learns_from_unlabelled_images_and_loads_without_teacher(
    trained, data, tmp_path, monkeypatch, caplog
):
    teacher = shutil.copytree(trained, tmp_path / "teacher")
    run = tmp_path / "student"
    # Besides 20 new images, a copy of the entire dataset, with its validation images and its masks.
    write_pairs(tmp_path / "photos/new", tmp_path / "unused", 20, seed=2)
    shutil.copytree(data, tmp_path / "photos/copy")
    teacher_files = read_file_contents(teacher)
    teachers = []
    build_loss = Teacher.build_distillation_loss
    monkeypatch.setattr(
        Teacher,
        "build_distillation_loss",
        lambda *args: teachers.append(args[0]) or build_loss(*args),
    )
    flags = make_teacher_flags(
        get_checkpoint_path(teacher), "--unlabelled_dir", tmp_path / "photos"
    )
    train_demo(data, run, *TINY_STUDENT_BINDINGS, "MAX_STEPS=60", "LOG_EVERY=15", flags=flags)

    assert "20 unlabelled images, leaving out 34 copies" in caplog.text
    first, *_, last, validation = read_jsonl(run / "metrics.jsonl")
    assert last["loss/teacher"] < first["loss/teacher"] / 2
    assert last["loss/imitation"] < first["loss/imitation"]
    assert validation["miou"] > 0.5
    assert read_file_contents(teacher) == teacher_files
    saved = read_checkpoint_weights(teacher)
    for name, variable in teachers[0].trained.model.variables.items():
        np.testing.assert_array_equal(variable, saved[name])

    shutil.rmtree(teacher)
    assert rlseg.load(run).predict(data / "images/val/1_0.png").labels.max() == 2
    assert call_command("evaluate", "--run_dir", run) == 0
    assert call_command("export", "--run_dir", run, "--output_dir", tmp_path / "exported") == 0


@pytest.mark.slow
def test_teacher_batch_norm_statistics_are_unchanged(data, tmp_path, monkeypatch):
    """Also: without imitation there is no adapter, and a student resumes exactly."""
    pretrained = "--weights", CHECKPOINTS / "timm18.safetensors"
    short_run_bindings = "MAX_STEPS=2", "VALIDATE_EVERY=0", "ROLLOUT_STEPS=0"
    train_demo(
        data,
        tmp_path / "teacher",
        *TINY_BINDINGS,
        *short_run_bindings,
        "PSPNet.stages=(1,)",
        flags=pretrained,
    )
    teachers = []
    build_loss = Teacher.build_distillation_loss
    monkeypatch.setattr(
        Teacher,
        "build_distillation_loss",
        lambda *args: teachers.append(args[0]) or build_loss(*args),
    )
    bindings = (
        *TINY_STUDENT_BINDINGS,
        *short_run_bindings,
        "IMITATION_WEIGHT=0",
        "CHECKPOINT_EVERY=1",
    )
    flags = make_teacher_flags(tmp_path / "teacher")
    train_demo(data, tmp_path / "uninterrupted", *bindings, flags=flags)
    saved = read_checkpoint_weights(tmp_path / "teacher")
    assert saved["backbone/stem1/mean"].any()
    for name, variable in teachers[0].trained.model.variables.items():
        np.testing.assert_array_equal(variable, saved[name])
    assert not any(
        "adapter" in name for name in read_checkpoint_weights(tmp_path / "uninterrupted")
    )
    assert "loss/imitation" not in read_jsonl(tmp_path / "uninterrupted/metrics.jsonl")[0]

    resumed = shutil.copytree(tmp_path / "uninterrupted", tmp_path / "resumed")
    get_checkpoint_path(resumed).unlink()
    train_demo(data, resumed, *bindings, flags=flags)
    assert_same_weights(tmp_path / "uninterrupted", resumed)


def test_unlabelled_images_are_ignored_pixels_and_at_most_half_of_the_stream(tmp_path):
    image_path = save_image(tmp_path / "photo.png", Image.new("L", (40, 30)))
    stream = TrainingStream([], SampleReader(None), unlabelled=[image_path])
    assert set(np.unique(stream._read_source(image_path)[1])) == {IGNORED}
    mostly_unlabelled = TrainingStream([None] * 10, None, unlabelled=[image_path] * 990)
    assert (mostly_unlabelled._get_epoch_order(0) < 10).mean() == pytest.approx(0.5, abs=0.01)


def test_invalid_teacher_flags_are_reported(trained, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    (other / "classes.txt").write_text("cat\ndog\nfox\n", encoding="utf-8")
    (other / "broken.jpg").write_bytes(b"not an image")
    for data_directory, flags, message in [
        (data, ["--gin_file", "distill.gin"], "needs --teacher"),
        (data, ["--teacher", trained], "needs --gin_file distill.gin"),
        (data, ["--unlabelled_dir", data], "needs a --teacher"),
        (data, make_teacher_flags(tmp_path / "nowhere"), "not a run directory"),
        (data, make_teacher_flags(trained, "--unlabelled_dir", data), "no images other than"),
        (data, make_teacher_flags(trained, "--unlabelled_dir", other), "broken.jpg"),
        (other, make_teacher_flags(trained), "trained on the same classes"),
    ]:
        with pytest.raises(UserError, match=message):
            train_demo(
                data_directory, tmp_path / "run", *TINY_BINDINGS, "WEIGHTS=None", flags=flags
            )


def test_high_resolution_teacher_runs_at_student_resolution(tmp_path):
    fixture_directory = CHECKPOINTS.parent
    flags = make_teacher_flags(fixture_directory / "format_2/large")
    bindings = *TINY_STUDENT_BINDINGS, "MAX_STEPS=20", "LOG_EVERY=10", "VALIDATE_EVERY=0"
    train_demo(fixture_directory / "format_1/data", tmp_path, *bindings, flags=flags)
    first, last = read_jsonl(tmp_path / "metrics.jsonl")
    assert last["loss/imitation"] < first["loss/imitation"]
