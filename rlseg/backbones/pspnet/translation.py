"""Translates another library's ResNet or PSPNet into rlseg's variable names and layouts."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from rlseg.backbones.pretrained import Arrays, Pretrained
from rlseg.backbones.pspnet.spec import DEPTHS, ResNetSpec
from rlseg.nn.feature_stack import PYRAMID_BINS
from rlseg.utils.errors import UserError, check_argument, format_list


def translate_checkpoint(
    path: Path,
    arrays: Mapping[str, np.ndarray],
    rename: Callable[[str], str | None],
    bins: tuple[int, ...] = PYRAMID_BINS,
    **conventions: Any,
) -> Pretrained:
    """Infers a checkpoint's architecture, and renames its arrays.

    Args:
        path: The checkpoint's path.
        arrays: Its arrays, by their names in the file.
        rename: Returns an array's variable name, or None to discard it.
        bins: The order of the pyramid's branches in the file.
        **conventions: `family`, and the other fields of `ResNetSpec` that shapes do not determine.
    """
    translated = {}
    for name, array in arrays.items():
        if new_name := rename(name):
            translated[new_name] = np.asarray(array, np.float32)
    nonfinite_names = [name for name, array in translated.items() if not np.isfinite(array).all()]
    check_argument(
        not nonfinite_names,
        f"{path} contains weights that are not finite:{format_list(nonfinite_names)}",
    )
    try:
        spec = replace(_infer_spec(path, translated, conventions.pop("family")), **conventions)
        if spec.classes:
            _split_classifier(translated, spec, bins)
    except KeyError as error:
        raise UserError(f"{path} is not a complete ResNet or PSPNet: it lacks {error}.") from None
    return Pretrained(path, spec, translated)


def _infer_spec(path: Path, arrays: Arrays, family: str) -> ResNetSpec:
    def get_width(layer: str) -> int:
        return int(arrays[f"{layer}/kernel"].shape[-1])

    def has_prefix(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in arrays)

    block_ids = {m.groups() for name in arrays if (m := re.search(r"stage(\d)/block(\d+)", name))}
    block_counts = tuple(
        sum(stage == stage_number for stage, _ in block_ids) for stage_number in "1234"
    )
    layout = (block_counts, has_prefix("backbone/stage1/block0/conv3"))
    depths = [depth for depth, known_layout in DEPTHS.items() if known_layout == layout]
    check_argument(
        depths, f"{path} is not a complete ResNet: its stages have {block_counts} blocks."
    )
    stem = tuple(
        get_width(f"backbone/stem{n}")
        for n in ((1, 2, 3) if has_prefix("backbone/stem2") else (1,))
    )
    spec = ResNetSpec(family, depths[0], get_width("backbone/stage1/block0/conv1"), stem)
    if has_prefix("backbone/pyramid") or has_prefix("base/"):
        spec = replace(spec, pyramid_width=get_width("backbone/pyramid/bin1"))
    if has_prefix("base/"):
        spec = replace(
            spec, classifier_width=get_width("base/block"), classes=get_width("base/output")
        )
    return spec


def _split_classifier(arrays: Arrays, spec: ResNetSpec, bins: tuple[int, ...]) -> None:
    """Splits the classifier's kernel into one per map of the feature stack, in the stack's order."""
    kernel = arrays.pop("base/block/kernel")
    split_indices = [-(spec.pyramid_width or 0) * remaining for remaining in (4, 3, 2, 1)]
    grid_kernel, *branches = np.split(kernel, split_indices, axis=2)
    for index, map_kernel in enumerate(
        [grid_kernel, *(branches[bins.index(b)] for b in PYRAMID_BINS)]
    ):
        arrays[f"base/block/part{index}/kernel"] = map_kernel
