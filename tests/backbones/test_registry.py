"""A pretrained family that is registered from outside the package."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import rlseg
from examples.custom_family import PatchEmbeddingSpec
from rlseg.backbones.pretrained import BackboneSpec
from rlseg.backbones.registry import list_families, register_family
from rlseg.backbones.sources import read_pretrained
from tests.helpers import (
    CHECKPOINTS,
    ROOT,
    TINY_BINDINGS,
    build_small_model,
    list_checkpoint_steps,
    make_gin_flags,
    read_checkpoint_weights,
    start_command,
    wait_for_exit,
)

STATE = {
    "projection.weight": np.random.default_rng(0).normal(0, 0.1, (16, 3, 8, 8)).astype(np.float32),
    "projection.bias": np.arange(16, dtype=np.float32) / 16,
}
LOAD_AND_RESUME = """
import sys, numpy, rlseg
run_dir = sys.argv[1]
assert rlseg.load(run_dir).predict(numpy.zeros((20, 30, 3), "uint8")).labels.shape == (20, 30)
rlseg.fit(run_dir + "/config.gin", gin_params="MAX_STEPS=2", run_dir=run_dir)
"""


def test_external_family_trains_loads_and_resumes_in_new_processes(data, tmp_path, monkeypatch):
    monkeypatch.setenv("RLSEG_HOME", str(tmp_path))
    (tmp_path / "weights").mkdir()
    save_file(STATE, tmp_path / "weights/patch-embedding-small.safetensors")
    run_dir = tmp_path / "run"
    flags = "--gin_file", "examples/custom_family.gin", "--data_dir", data, "--run_dir", run_dir
    weights_flag = "--weights", "my-organization/patch-embedding-small"
    bindings = "MAX_STEPS=1", "VALIDATE_EVERY=0", "ROLLOUT_STEPS=0", "BACKBONE_LR_RATIO=0"
    wait_for_exit(
        start_command(
            "train", *flags, *weights_flag, *make_gin_flags(*TINY_BINDINGS, *bindings), cwd=ROOT
        )
    )
    stored_spec = json.loads((run_dir / "run.json").read_bytes())["spec"]
    assert stored_spec.items() >= {"kind": "patch_embedding", "patch_size": 8, "width": 16}.items()

    subprocess.run([sys.executable, "-c", LOAD_AND_RESUME, run_dir], cwd=ROOT, check=True)
    assert list_checkpoint_steps(run_dir)[-2:] == [1, 2]
    restored_bias = read_checkpoint_weights(run_dir)["backbone/projection/bias"]
    np.testing.assert_array_equal(restored_bias, STATE["projection.bias"])


@pytest.mark.parametrize(
    ("import_line", "message"),
    [
        ("import uninstalled_family", "'unknown'.*import uninstalled_family.*PYTHONPATH"),
        ("", "'unknown', which is not registered"),
    ],
)
def test_missing_family_module_is_reported(tmp_path, import_line, message):
    run_dir = shutil.copytree(CHECKPOINTS.parent / "format_2/large", tmp_path / "run")
    stored = json.loads((run_dir / "run.json").read_bytes())
    stored["spec"]["kind"] = "unknown"
    (run_dir / "run.json").write_text(json.dumps(stored))
    with (run_dir / "config.gin").open("a") as file:
        file.write(f"\n{import_line}\n")
    with pytest.raises(rlseg.UserError, match=message):
        rlseg.load(run_dir)


def test_each_checkpoint_is_read_by_its_own_family(tmp_path):
    save_file(STATE, tmp_path / "external.safetensors")
    save_file({"weight": np.zeros(1)}, tmp_path / "unknown.safetensors")
    assert read_pretrained(str(tmp_path / "external.safetensors")).spec.patch_size == 8
    assert read_pretrained(str(CHECKPOINTS / "timm18.safetensors")).spec.family == "timm"
    with pytest.raises(rlseg.UserError, match="not a checkpoint of a registered backbone family"):
        read_pretrained(str(tmp_path / "unknown.safetensors"))


def test_wrong_network_error_names_the_binding():
    spec = PatchEmbeddingSpec(family="patch embedding", patch_size=8, width=16)
    with pytest.raises(rlseg.UserError, match=r"Model\.backbone = @PatchEmbedding"):
        build_small_model(spec=spec)


def test_duplicate_tag_is_rejected():
    class DuplicateSpec(BackboneSpec, frozen=True, tag="resnet"):
        pass

    with pytest.raises(ValueError, match="'resnet' is already registered"):
        register_family(dataclasses.replace(list_families()[0], spec_type=DuplicateSpec))
