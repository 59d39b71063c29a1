"""The interfaces of a model's components: backbone, refiner, policy, reward and exploration.

A component creates its variables through the `Scope` that it is given, so that they are trained and
saved. Subclass an interface to inherit its defaults. In training, `tf.summary.scalar(tag, value)`
in any component or loss is logged to TensorBoard and metrics.jsonl.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import tensorflow as tf

from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.resampling import Geometry
from rlseg.nn.rng import StatelessRng
from rlseg.targets import Targets

_Component = TypeVar("_Component")
PixelLoss = Callable[[tf.Tensor, Targets], tf.Tensor]


class Mode(enum.Enum):
    """What a rollout is run for."""

    TRAINING = enum.auto()  # on crops of a fixed shape, with dropout and sampled actions
    TEACHING = enum.auto()  # on a student's crops, deterministically
    INFERENCE = enum.auto()  # on whole images of any size, deterministically


@dataclass(frozen=True)
class HeadSpec:
    """What a head's constructor is told about the backbone and the data."""

    channels: list[int]  # of each map in the feature stack
    geometry: Geometry  # maps the grid of cells to the images that the heads receive
    classes: int
    subcells: int  # logits per cell, along each axis
    zoom: int = 1  # pixels of those images per backbone pixel, along each axis


class Decision(NamedTuple):
    """A policy's output for one rollout step."""

    actions: tf.Tensor  # int32 [batch, rows, columns]: 0 marks a cell uncertain, 1 adopts it
    logits: tf.Tensor  # [batch, rows, columns, 2]: of the two actions
    value: tf.Tensor  # [batch, rows, columns]: the critic's estimate of the return


class Looks(NamedTuple):
    """A refiner's logits for the refined cells, at a finer resolution than the rollout's."""

    places: tf.Tensor  # int32 [batch, patches]: cell indices, in row-major order
    used: tf.Tensor  # [batch, patches]: 1.0, or 0.0 for padding
    before: tf.Tensor  # [batch, patches, size, size, classes]: the base logits, resized
    after: tf.Tensor  # the refined logits, in the shape of `before`

    def compute_loss(
        self, targets: Targets, pixel_loss: PixelLoss, reward: "Reward"
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Scores the patches as one image that is a cell wide. See `Refinement.compute_loss`."""
        batch_size, patch_count, size, _, class_count = self.after.shape
        patch_targets = targets.gather_cells(self.places, self.used, size)
        before = tf.reshape(self.before, [batch_size, -1, size, class_count])
        after = tf.reshape(self.after, [batch_size, -1, size, class_count])
        predicted = tf.argmax(tf.stack([before, after]), -1, tf.int32)
        actions = 1 - tf.cast(self.used, tf.int32)[None, ..., None]
        rewards = tf.reshape(
            reward(predicted, actions, patch_targets), [batch_size, 1, patch_count]
        )
        grid_shape = targets.inside.shape
        cell_count = grid_shape[1] * grid_shape[2]
        cell_rewards = tf.reshape(rewards @ tf.one_hot(self.places, cell_count), grid_shape)
        # Scaled as if every cell were refined, so that it weighs as much as the base head's loss.
        loss = pixel_loss(after, patch_targets) * (cell_count / patch_count)
        return loss, tf.stop_gradient(cell_rewards)


class Refinement(NamedTuple):
    """A refiner's output. Override `compute_loss` in a subclass to train it on another loss."""

    logits: tf.Tensor
    looks: Looks | None = None  # if given, these are trained and drawn instead of `logits`

    def compute_loss(
        self, targets: Targets, pixel_loss: PixelLoss, reward: "Reward"
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Scores one rollout step.

        Args:
            targets: The batch's labels.
            pixel_loss: The configured loss of (logits, targets), normalised for the global batch.
            reward: The configured reward.

        Returns:
            The scalar loss, and the rewards [batch, rows, columns]. If the rewards are None,
            `reward` is called once on the whole rollout.
        """
        if self.looks:
            return self.looks.compute_loss(targets, pixel_loss, reward)
        return pixel_loss(self.logits, targets), None


class Backbone(Protocol):
    """Turns images into features. It is constructed as `Backbone(scope, spec, frozen)`.

    `spec` describes the checkpoint that --weights names, or is None.
    """

    geometry: Geometry  # maps its grid of cells to the image
    channels: list[int]  # of each map that `stack` returns
    uses_batch_statistics: bool = False  # whether devices exchange statistics in training
    narrowed: bool = False  # whether it holds only a slice of the checkpoint's channels
    # Prefixes of variable names: those that a checkpoint must provide, those that it may hold
    # unused, and those that still train when the rest is frozen and comes from another run.
    restored: Sequence[str] = ()
    left_out: Sequence[str] = ()
    neck_names: Sequence[str] = ()
    # If only some restored layers are tuned: each one's learning-rate factor, by its prefix.
    layer_rates: Mapping[str, float] = {}

    def encode(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        """Runs the layers that can be frozen and cached, on RGB [batch, height, width, 3] to 255."""

    def stack(self, encoded: list[tf.Tensor]) -> FeatureStack:
        """Returns a map [batch, rows, columns, channels], followed by at least one smaller map."""


class Refiner(Protocol):
    """Applies the policy's actions. It is constructed as `Refiner(scope, head_spec, starts_at_zero)`.

    With `starts_at_zero`, it should not change the prediction until it has trained.
    """

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> Any:
        """Computes the tensors that all steps share. `images` have the resolution of `Fit.detail`."""

    def __call__(
        self,
        prepared: Any,
        base: tf.Tensor,
        logits: tf.Tensor,
        actions: tf.Tensor,
        rng: StatelessRng | None,
    ) -> tf.Tensor | Refinement:
        """Returns the next float32 logits, in the shape of `logits`.

        Args:
            prepared: The result of `prepare`.
            base: The base head's logits, [batch, rows * subcells, columns * subcells, classes].
            logits: The previous step's logits.
            actions: int32 [batch, rows, columns], where 0 marks a cell uncertain.
            rng: The source of dropout in training, and otherwise None.
        """


class Policy(Protocol):
    """Chooses an action for each cell. It is constructed as `Policy(scope, head_spec)`."""

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> Any:
        """Computes the tensors that all steps share."""

    def __call__(
        self,
        prepared: Any,
        probabilities: tf.Tensor,
        unrefined_mask: tf.Tensor,
        rng: StatelessRng | None,
    ) -> Decision:
        """Returns one step's actions.

        Args:
            prepared: The result of `prepare`.
            probabilities: The current prediction, [batch, rows * subcells, columns * subcells, classes].
            unrefined_mask: int32 [batch, rows, columns]: 1 where no step has chosen action 0.
            rng: The source of dropout and sampled actions in training, and otherwise None.
        """


class Reward(Protocol):
    """Computes each action's reward."""

    def __call__(self, predicted: tf.Tensor, actions: tf.Tensor, targets: Targets) -> tf.Tensor:
        """Returns float32 rewards in the shape of `actions`.

        Usually this is called once for the whole rollout, on the image's grid of cells.

        A refiner that returns `Looks`, as the one for large images does, calls it at every step on
        the refined cells alone. Then T is 1, `rows` is the number of patches, `columns` is 1, and
        `size` is the patches' size. Adjacent rows are not neighbours in the image, so a reward must
        not pool over them.

        Args:
            predicted: int32 [T + 1, batch, rows * size, columns * size]: the most probable class of
                each logit, before the first step and after each. `size` is usually `subcells`.
            actions: int32 [T, batch, rows, columns], where 0 marks a cell uncertain.
            targets: The labels, in the same layout.
        """


class Exploration(Protocol):
    """Chooses the training actions instead of the policy, which then learns off-policy."""

    def __call__(
        self, decision: Decision, unrefined_mask: tf.Tensor, targets: Targets, rng: StatelessRng
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the actions and their weights in the policy's losses, both [batch, rows, columns]."""


class Calibration(Protocol):
    """Fits a policy's inference-time parameters to whole training images, before each checkpoint."""

    def set_class_pixels(self, class_pixels: Sequence[int]) -> None:
        """Receives each class's pixel count in the training data, before the first step."""

    def score_cells(self, decision: Decision, probabilities: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns named scores [1, rows, columns] for one image's first rollout step."""

    def fit_scores(self, image_scores: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Updates its variables from each image's result of `score_cells`."""


@runtime_checkable
class Calibrated(Protocol):
    """Optional for a policy that needs calibration."""

    calibration: Calibration | None


@runtime_checkable
class ModeDependent(Protocol):
    """Optional for a policy or refiner whose computation differs between modes."""

    def with_mode(self, mode: Mode) -> Any:
        """Returns a component for `mode` that shares this one's variables."""


def bind_mode(component: _Component, mode: Mode) -> _Component:
    """Returns the variant of `component` for `mode`, or `component` if it has no variants."""
    return component.with_mode(mode) if isinstance(component, ModeDependent) else component


def require_contract(component: object, interface: type) -> None:
    """Raises TypeError, naming the members of `interface` that `component` lacks."""
    methods = [name for name, member in vars(interface).items() if callable(member)]
    public_methods = [name for name in methods if name == "__call__" or not name.startswith("_")]
    stubs = {
        name for name in methods if getattr(type(component), name, None) is vars(interface)[name]
    }
    required = [*interface.__annotations__, *public_methods]
    if missing := [name for name in required if not hasattr(component, name) or name in stubs]:
        raise TypeError(
            f"{type(component).__name__} lacks {', '.join(missing)}, which rlseg.parts."
            f"{interface.__name__} requires."
        )
