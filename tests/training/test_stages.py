"""Initializing from another run, and selecting the trainable components."""

import shutil

import numpy as np
import pytest

from rlseg.runs.directory import RunDirectory
from rlseg.utils.errors import UserError
from tests.helpers import (
    CHECKPOINTS,
    TINY_BINDINGS,
    get_checkpoint_path,
    read_checkpoint_weights,
    read_file_contents,
    train_demo,
)

SHORT_RUN_BINDINGS = *TINY_BINDINGS, "MAX_STEPS=2", "VALIDATE_EVERY=0"
ZERO_STEP_BINDINGS = *SHORT_RUN_BINDINGS, "MAX_STEPS=0"


def find_changed_components(before, after):
    names = (name for name in after if name in before and not name.startswith("optimizer/"))
    return {n.split("/")[0] for n in names if not np.array_equal(before[n], after[n])}


@pytest.mark.parametrize("step", [None, 30])
def test_restored_weights_equal_the_unmodified_source(trained, data, tmp_path, step):
    before = read_file_contents(trained)
    source = get_checkpoint_path(trained, step) if step else trained
    train_demo(data, tmp_path, *ZERO_STEP_BINDINGS, "SEED=1", flags=["--weights", source])
    target_weights = read_checkpoint_weights(tmp_path)
    source_weights = read_checkpoint_weights(
        trained, step or RunDirectory(trained).find_best_step()
    )
    assert target_weights.keys() == source_weights.keys()
    assert not find_changed_components(source_weights, target_weights)
    assert not any(
        array.any() for name, array in target_weights.items() if name.startswith("optimizer/")
    )
    assert read_file_contents(trained) == before


def test_each_stage_changes_only_its_trainable_components(data, tmp_path):
    """The backbone has batch norm, whose statistics are among the weights that are compared."""
    frozen = "BACKBONE_LR_RATIO=0"
    stages = [
        (["MAX_STEPS=0"], None),
        ([frozen, "ROLLOUT_STEPS=0"], {"base"}),
        ([frozen, "BASE_LR_RATIO=0"], {"classification", "policy"}),
        (["CLASSIFICATION_LR_RATIO=0", "POLICY_LR_RATIO=0"], {"backbone", "base"}),
    ]
    source = CHECKPOINTS / "timm18.safetensors"
    for index, (bindings, expected) in enumerate(stages):
        run = tmp_path / str(index)
        train_demo(
            data,
            run,
            *SHORT_RUN_BINDINGS,
            "PSPNet.stages=(1,)",
            *bindings,
            flags=["--weights", source],
        )
        if expected:
            before = read_checkpoint_weights(source)
            after = read_checkpoint_weights(run)
            assert find_changed_components(before, after) == expected
            statistics_changed = not np.array_equal(
                before["backbone/stem1/mean"], after["backbone/stem1/mean"]
            )
            assert statistics_changed == ("backbone" in expected)
        source = run


@pytest.mark.parametrize("names", ["ground\nwall\nsky\nsea\n", "cat\ndog\nfox\n"])
def test_different_classes_reinitialize_the_output_layers(trained, data, tmp_path, names, caplog):
    data_copy = shutil.copytree(data, tmp_path / "other")
    (data_copy / "classes.txt").write_text(names, encoding="utf-8")
    train_demo(
        data_copy,
        tmp_path / "run",
        *ZERO_STEP_BINDINGS,
        flags=["--weights", get_checkpoint_path(trained)],
    )
    target_weights = read_checkpoint_weights(tmp_path / "run")
    source_weights = read_checkpoint_weights(trained)
    for name in ("backbone/stem1/kernel", "base/block/part0/kernel", "policy/block2/kernel"):
        np.testing.assert_array_equal(target_weights[name], source_weights[name])
    assert target_weights["base/output/bias"].tolist() == [0] * len(names.split())
    assert "New: base/output, classification/" in caplog.text


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["PSPNet.width=8"], "The backbone is not that of step"),
        (
            ["BACKBONE_LR_RATIO=0", "BASE_LR_RATIO=0", "ROLLOUT_STEPS=0"],
            "Every component is frozen",
        ),
    ],
)
def test_an_invalid_stage_is_rejected(trained, data, tmp_path, bindings, message):
    with pytest.raises(UserError, match=message):
        train_demo(data, tmp_path, *ZERO_STEP_BINDINGS, *bindings, flags=["--weights", trained])


def test_a_run_cannot_start_from_itself(trained, data):
    before = read_file_contents(trained)
    with pytest.raises(UserError, match=r"source run of --weights\. Choose another --run_dir"):
        train_demo(data, trained, flags=["--weights", get_checkpoint_path(trained)])
    assert read_file_contents(trained) == before
