"""A backbone and three heads, with their variables by name."""

from collections.abc import Callable, Iterable, Mapping

import gin
import numpy as np
import tensorflow as tf

from rlseg.backbones.pretrained import BackboneSpec
from rlseg.backbones.pspnet.network import PSPNet
from rlseg.configuration.gin_state import get_gin_state
from rlseg.data.resize_config import ResizeConfig
from rlseg.methods.base_head import BaseHead
from rlseg.methods.budget import Budgeted
from rlseg.methods.ciss.heads import ClassificationHead, PolicyHead
from rlseg.nn.resampling import Geometry
from rlseg.nn.scope import ComputeConfig, Scope
from rlseg.parts import Backbone, Calibrated, HeadSpec, Policy, Refiner, require_contract
from rlseg.utils.errors import check_argument, check_integer, check_number, format_list


@gin.configurable(denylist=["spec", "class_count", "compute_config"])
class Model:
    """Builds the four components that gin selects, and holds their variables.

    Args:
        spec: The pretrained checkpoint's architecture, if there is one.
        class_count: The number of classes.
        compute_config: The precision and kernels to compute with.
        backbone: The constructor of the backbone.
        base_head: The constructor of the head that makes the first prediction.
        classification_head: The constructor of the refiner.
        policy_head: The constructor of the policy.
        backbone_lr_ratio: 0 freezes the restored backbone, and any larger value trains it.
        warm_start: Whether to initialize the correction to zero, and the base head from the
            checkpoint's classifier if its class count matches. False is the paper's random start.
        subcells: Logits per cell along each axis, for a refiner that predicts within cells.
        seed: The seed of the initial values.
    """

    def __init__(
        self,
        spec: BackboneSpec | None,
        class_count: int,
        compute_config: ComputeConfig,
        *,
        backbone: Callable[..., Backbone] = PSPNet,
        base_head: Callable[..., BaseHead] = BaseHead,
        classification_head: Callable[..., Refiner] = ClassificationHead,
        policy_head: Callable[..., Policy] = PolicyHead,
        backbone_lr_ratio: float = 0,
        warm_start: bool = True,
        subcells: int = 1,
        seed: int = 0,
    ) -> None:
        check_integer("SEED", seed, 0)
        check_number("BACKBONE_LR_RATIO", backbone_lr_ratio)
        # A component may call a configurable while it is traced, which can be in any thread.
        self.gin_state = get_gin_state()
        scope = Scope(seed, compute_config)
        self.scope = scope
        self._frozen_names: set[str] = set()
        self.class_count = class_count
        self.compute_config = compute_config
        self.variables = scope.variables
        self.spec = spec
        self.frozen = backbone_lr_ratio == 0
        self.subcells = subcells
        self.backbone = backbone(scope / "backbone", spec, self.frozen)
        require_contract(self.backbone, Backbone)
        self.has_frozen_encoder = self.frozen and spec is not None
        factor = ResizeConfig().downsample_factor
        self.downsample_factor = factor
        backbone_geometry = self.backbone.geometry
        check_argument(
            factor == 1 or not backbone_geometry.aligned,
            "LOOK_DETAIL above 1 needs the DINOv2 backbone. Set it to 1.",
        )
        self.geometry = Geometry(
            backbone_geometry.stride * factor,
            backbone_geometry.aligned,
            backbone_geometry.multiple * factor,
        )
        head_spec = HeadSpec(self.backbone.channels, self.geometry, class_count, subcells, factor)
        self.head_spec = head_spec
        can_reuse_classifier = (
            warm_start and spec and spec.classes == class_count and not self.backbone.narrowed
        )
        pretrained_width = spec.classifier_width if spec and can_reuse_classifier else None
        self.has_pretrained_classifier = pretrained_width is not None
        self.base = base_head(scope / "base", head_spec, pretrained_width)
        self.classification = classification_head(scope / "classification", head_spec, warm_start)
        self.policy = policy_head(scope / "policy", head_spec)
        require_contract(self.classification, Refiner)
        require_contract(self.policy, Policy)
        self.calibration = self.policy.calibration if isinstance(self.policy, Calibrated) else None
        self.has_budget = isinstance(self.policy, Budgeted) and self.policy.budget is not None

    def encode(self, images: tf.Tensor, training: bool = False) -> list[tf.Tensor]:
        """Runs `Backbone.encode` on `images`, downsampled to the backbone's resolution."""
        if self.downsample_factor > 1:
            images = tf.nn.avg_pool2d(
                tf.cast(images, tf.float32), self.downsample_factor, self.downsample_factor, "SAME"
            )
        return self.backbone.encode(images, training)

    def get_trainable_variables(self, *component_names: str) -> dict[str, tf.Variable]:
        """Returns the trainable variables of `component_names`, by variable name."""
        return {
            name: variable
            for name, variable in self.variables.items()
            if variable.trainable
            and get_component_name(name) in component_names
            and name not in self._frozen_names
        }

    def freeze(self, names: Iterable[str]) -> None:
        """Excludes the variables in `names` from training."""
        self._frozen_names.update(names)

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.variables[name].assign(array)

    def find_mismatched_variables(self, arrays: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the names that only `arrays` or the model has, or whose shapes differ."""
        saved_shapes = {(name, array.shape) for name, array in arrays.items()}
        model_shapes = {(name, tuple(variable.shape)) for name, variable in self.variables.items()}
        return sorted({name for name, _ in saved_shapes ^ model_shapes})

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Assigns a checkpoint of the same architecture, whose policy a fixed rule may replace.

        Raises:
            UserError: If a variable is missing, unexpected or of another shape.
        """
        if not self.get_trainable_variables("policy"):
            arrays = {
                name: array
                for name, array in arrays.items()
                if get_component_name(name) != "policy" or name in self.variables
            }
        mismatched_names = self.find_mismatched_variables(arrays)
        check_argument(
            not mismatched_names,
            "The settings describe another network than the checkpoint's. Keep the model settings "
            f"that were used in training. These variables differ:{format_list(mismatched_names)}",
        )
        self.assign(arrays)


COMPONENT_NAMES = ("backbone", "base", "classification", "policy")
ADAPTER = "adapter"  # a fifth component, which a student has only during distillation


def get_component_name(variable_name: str) -> str:
    return variable_name.partition("/")[0]
