"""Restores a model's weights from a pretrained network, or from another run."""

from rlseg.backbones.pretrained import Arrays, Pretrained
from rlseg.backbones.registry import get_family
from rlseg.model import Model, get_component_name
from rlseg.utils.errors import check_argument, format_list


def restore_pretrained(model: Model, pretrained: Pretrained) -> set[str]:
    """Assigns all of the pretrained weights or none, and returns the restored variable names.

    Raises:
        UserError: If an array is missing, unexpected or of the wrong shape.
    """
    check_argument(
        not (model.backbone.narrowed and model.frozen),
        "A slice of a pretrained network must be fine-tuned. "
        "Set BACKBONE_LR_RATIO above 0, or PSPNet.width_multiplier = 1.",
    )
    restored_prefixes = list(model.backbone.restored)
    excluded_prefixes = list(model.backbone.left_out)
    (restored_prefixes if model.has_pretrained_classifier else excluded_prefixes).append("base/")
    expected_shapes = {
        n: tuple(v.shape)
        for n, v in model.variables.items()
        if n.startswith(tuple(restored_prefixes))
    }
    arrays = _slice_to_model(model, pretrained.arrays)
    available = {
        name: a for name, a in arrays.items() if not name.startswith(tuple(excluded_prefixes))
    }
    problems = [f"{name} is missing" for name in expected_shapes if name not in available]
    for name, array in available.items():
        if name not in expected_shapes:
            problems.append(f"{name} is not a variable of the model")
        elif array.shape != expected_shapes[name]:
            problems.append(f"{name} has shape {array.shape}, not {expected_shapes[name]}")
    check_argument(
        not problems,
        f"{pretrained.path} looks like {pretrained.spec} but matches it only partially. "
        f"Pass a complete, supported checkpoint as --weights.{format_list(problems)}",
    )
    model.assign(available)
    return set(available)


def restore_from_run(model: Model, arrays: Arrays, same_classes: bool, source: str) -> set[str]:
    """Copies each layer whose shapes match in another run, and returns the restored variable names.

    Args:
        model: The model to initialize.
        arrays: The other run's weights, by variable name.
        same_classes: Whether the class names match. If not, output layers are not restored.
        source: Describes the other run in error messages.

    Raises:
        UserError: If the encoder cannot be restored completely.
    """
    arrays = _slice_to_model(model, arrays)
    mismatched_layers = {_get_layer_name(name) for name in model.find_mismatched_variables(arrays)}
    matching = {
        name: array
        for name, array in arrays.items()
        if _get_layer_name(name) not in mismatched_layers
        and (same_classes or "/output/" not in name)
    }
    encoder_names = [
        name for name in model.variables if name.startswith(tuple(model.backbone.restored))
    ]
    missing = [name for name in encoder_names if name not in matching]
    check_argument(
        not missing,
        f"The backbone is not that of {source}. Start from that run's gin files, and keep the "
        f"backbone's settings. Mismatched variables:{format_list(missing, 3)}",
    )
    model.assign(matching)
    if model.frozen:
        backbone = (name for name in matching if get_component_name(name) == "backbone")
        model.freeze(
            name for name in backbone if not name.startswith(tuple(model.backbone.neck_names))
        )
    return set(matching)


def _get_layer_name(name: str) -> str:
    return name.rpartition("/")[0]


def _slice_to_model(model: Model, arrays: Arrays) -> Arrays:
    slice_arrays = model.backbone.narrowed and model.spec and get_family(model.spec).slice_arrays
    return slice_arrays(arrays, model.variables) if slice_arrays else arrays
