"""Compares the production code and the literal implementation with the authors' reference values."""

import functools
import json

import h5py
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.literal import LiteralModel
from benchmarks.reference_weights import (
    REFERENCE_DIRECTORY,
    generate_reference_weights,
    select_pspnet_weights,
    write_checkpoint,
)
from rlseg.backbones.sources import read_pretrained
from rlseg.data.label_values import IGNORED
from rlseg.methods.base_head import BaseHead
from rlseg.methods.ciss.heads import ClassificationHead, PolicyHead
from rlseg.methods.ciss.reward import ContextReward
from rlseg.model import Model
from rlseg.nn.resampling import resize
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import ComputeConfig
from rlseg.parts import Mode
from rlseg.rl.objective import Objective
from rlseg.rl.rollout import Rollout, RolloutState
from rlseg.training.restore import restore_pretrained

pytestmark = pytest.mark.usefixtures("grappler")

ARRAYS = dict(np.load(REFERENCE_DIRECTORY / "rollout.npz"))
EXPECTED = json.loads((REFERENCE_DIRECTORY / "losses.json").read_text())
ACTIONS = ARRAYS["actions"].astype(np.int32)


@pytest.fixture(scope="module")
def weights():
    return generate_reference_weights()


@pytest.fixture(scope="module")
def pretrained(weights, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("weights") / "pspnet50_ade20k.ckpt"
    return read_pretrained(str(write_checkpoint(prefix, select_pspnet_weights(weights))))


class ReferenceActionPolicy(PolicyHead):
    def __call__(self, prepared, probabilities, unrefined_mask, rng):
        decision = super().__call__(prepared, probabilities, unrefined_mask, rng)
        return decision._replace(actions=tf.gather(ACTIONS, rng.step % 2)) if rng else decision


def map_reference_names():
    """Maps each reference head variable to the model's variables: several for a split kernel."""

    def list_split_kernels(layer):
        return [f"{layer}/part{index}/kernel" for index in range(5)]

    def list_norm_names(layer):
        return [[f"{layer}/scale"], [f"{layer}/shift"]]

    def list_tower_names(head):
        names = []
        for layer in (f"{head}/encoder/bin{b}" for b in (1, 2, 3, 6)):
            names += [[f"{layer}/kernel"], *list_norm_names(layer)]
        names += [
            list_split_kernels(f"{head}/prepared") + list_split_kernels(f"{head}/state"),
            *list_norm_names(f"{head}/block1"),
        ]
        for layer in (f"{head}/block{n}" for n in (2, 3, 4)):
            names += [[f"{layer}/kernel"], *list_norm_names(layer)]
        return names

    variable_names = [
        *[
            list_split_kernels("base/block"),
            *list_norm_names("base/block"),
            ["base/output/kernel"],
            ["base/output/bias"],
        ],
        *[*list_tower_names("classification"), ["classification/output/kernel"]],
        *[*list_tower_names("policy"), ["policy/actions/kernel"], ["policy/actions/bias"]],
        ["policy/value/kernel"],
    ]
    return dict(zip(EXPECTED["gradient_norms"], variable_names, strict=True))


def assert_matches_reference(arrays, losses, norms):
    for name in ("features_every_16th", "logits", "adopt_probability", "values", "rewards"):
        np.testing.assert_allclose(arrays[name], ARRAYS[name], rtol=0, atol=1e-4, err_msg=name)
    assert {n: float(v) for n, v in losses.items()} == pytest.approx(
        EXPECTED["summed_losses"], rel=1e-5
    )
    assert norms == pytest.approx(EXPECTED["gradient_norms"], rel=3e-4)


def compute_global_norm(*gradients):
    return float(np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in gradients)))


@pytest.mark.parametrize("winograd", [False, True])
def test_production_code_reproduces_the_reference(weights, pretrained, winograd):
    model = Model(
        pretrained.spec,
        150,
        ComputeConfig(winograd=winograd),
        base_head=functools.partial(BaseHead, dropout=0),
        classification_head=functools.partial(ClassificationHead, dropout=0),
        policy_head=functools.partial(ReferenceActionPolicy, dropout=0),
        warm_start=False,
    )
    restore_pretrained(model, pretrained)
    for reference_name, variable_names in map_reference_names().items():
        shapes = [model.variables[name].shape for name in variable_names]
        split_indices = np.cumsum([shape[2] for shape in shapes[:-1]], dtype=int)
        pieces = (
            np.split(weights[reference_name], split_indices, 2)
            if len(variable_names) > 1
            else [weights[reference_name]]
        )
        model.assign(
            {n: p.reshape(s) for n, p, s in zip(variable_names, pieces, shapes, strict=True)}
        )

    images = tf.constant(ARRAYS["images"])
    labels = tf.constant(np.where(ARRAYS["labels"] == 255, IGNORED, ARRAYS["labels"].astype(int)))
    objective = Objective(steps=2, reward=ContextReward())
    counts = objective.count_targets(model, labels)
    step = tf.function(
        lambda keys: objective(model, images, labels, StatelessRng(keys), counts), autograph=False
    )
    result, episode = step(tf.constant([0, 1], tf.int64))

    rollout = Rollout(model, Mode.TEACHING)
    context = rollout.compute_context(images)
    decisions = [
        rollout.evaluate_policy(context, RolloutState(logits, None)).logits
        for logits in episode.logits
    ]
    stack = model.backbone.stack(model.backbone.encode(images, False))
    features = tf.concat([resize(x, 12, 12, True) for x in stack], -1)
    arrays = episode._asdict() | {
        "features_every_16th": features[..., ::16],
        "adopt_probability": tf.nn.softmax(decisions)[..., 1],
    }
    pixel_count = int(counts.pixels) * 3
    cell_count = int(counts.cells) * 2
    losses = {
        n: v * (pixel_count if n == "classification" else cell_count)
        for n, v in result.losses.items()
    }
    norms = {
        reference_name: compute_global_norm(*(result.gradients[name] for name in variable_names))
        * (cell_count if reference_name.startswith("top_plc") else pixel_count)
        for reference_name, variable_names in map_reference_names().items()
    }
    assert_matches_reference(arrays, losses | {"total": objective.combine_losses(losses)}, norms)


def test_literal_implementation_reproduces_the_reference(weights):
    arguments = ARRAYS["images"], ARRAYS["labels"].astype(np.int32), 2, ACTIONS
    outputs, gradients = LiteralModel(weights, dropout=0).compute_gradients(*arguments)
    assert_matches_reference(
        outputs, outputs["losses"], {name: compute_global_norm(g) for name, g in gradients.items()}
    )


def assert_starts_as_pspnet(pretrained):
    model = Model(pretrained.spec, 150, ComputeConfig(winograd=True))
    restore_pretrained(model, pretrained)
    logits, _ = Rollout(model, Mode.TEACHING).predict_steps(tf.constant(ARRAYS["images"]), 2)
    np.testing.assert_allclose(logits[0], ARRAYS["pspnet_logits"], rtol=0, atol=1e-4)
    np.testing.assert_array_equal(logits[2], logits[0])


def test_warm_start_reproduces_pretrained_prediction(pretrained):
    assert_starts_as_pspnet(pretrained)


def test_keras_weight_file_reproduces_pretrained_prediction(weights, tmp_path):
    with h5py.File(tmp_path / "pspnet.h5", "w") as file:
        file.create_group("activation_1").attrs["weight_names"] = []
        for name, array in select_pspnet_weights(weights).items():
            layer, field = name.split("/")
            group = file.require_group(layer)
            dataset_name = f"{layer}_1/{field}:0"
            group[dataset_name] = array
            weight_names = [*group.attrs.get("weight_names", []), dataset_name.encode()]
            group.attrs["weight_names"] = np.array(weight_names, "S")
    assert_starts_as_pspnet(read_pretrained(str(tmp_path / "pspnet.h5")))
