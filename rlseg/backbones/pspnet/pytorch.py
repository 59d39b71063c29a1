"""timm's ImageNet ResNets and MMSegmentation's PSPNets."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlseg.backbones import torch_file
from rlseg.backbones.key_prefixes import find_key_prefix, select_by_prefix
from rlseg.backbones.pretrained import Arrays, Pretrained
from rlseg.backbones.pspnet.translation import translate_checkpoint
from rlseg.utils.errors import check_argument

_BINS = (1, 2, 3, 6)
# By the four stages' strides, then their dilations.
_OUTPUT_STRIDES: dict[tuple[float, ...], int] = {
    (1, 2, 1, 1, 1, 1, 2, 4): 8,
    (1, 2, 2, 1, 1, 1, 1, 2): 16,
    (1, 2, 2, 2, 1, 1, 1, 1): 32,
}
_FIELDS = {"weight": "scale", "bias": "shift", "running_mean": "mean", "running_var": "variance"}
_UNUSED = re.compile(r"(fc|auxiliary_head|data_preprocessor)\..*|.*\.num_batches_tracked")
_LAYERS = {
    r"(?:conv|bn)1|stem\.[01]": "backbone/stem1",
    r"stem\.[34]": "backbone/stem2",
    r"stem\.[67]": "backbone/stem3",
    r"layer(\d)\.(\d+)\.(?:conv|bn)(\d)": r"backbone/stage\1/block\2/conv\3",
    r"layer(\d)\.(\d+)\.downsample\.[01]": r"backbone/stage\1/block\2/shortcut",
    r"decode_head\.bottleneck\.(?:conv|bn)": "base/block",
    r"decode_head\.conv_seg": "base/output",
    **{
        rf"decode_head\.psp_modules\.{index}\.1\.(?:conv|bn)": f"backbone/pyramid/bin{b}"
        for index, b in enumerate(_BINS)
    },
}


def translate_timm(path: Path, state: Arrays, config: dict[str, Any]) -> Pretrained | None:
    prefix = find_key_prefix(path, state, "layer1.0.conv1.weight")
    if prefix is None:
        return None
    # MMSegmentation's `backbone.` has a sibling, `decode_head.`, that is restored too.
    prefix = re.sub(r"\bbackbone\.$", "", prefix)
    return _translate(path, select_by_prefix(state, prefix), "")


def read_pth(path: Path) -> Pretrained:
    saved = torch_file.load(path)
    check_argument(
        isinstance(saved, dict), f"{path} contains a pickled model object. Save its state_dict."
    )
    meta = _to_dict(saved.get("meta"))
    state = _to_dict(saved.get("state_dict", saved))
    config = next((meta[key] for key in ("config", "cfg") if isinstance(meta.get(key), str)), "")
    arrays = {str(name): array for name, array in state.items() if isinstance(array, np.ndarray)}
    names = meta.get("CLASSES") or _to_dict(meta.get("dataset_meta")).get("classes")
    class_names = list(map(str, names)) if isinstance(names, list | tuple) else None
    return replace(_translate(path, arrays, config), class_names=class_names)


def _to_dict(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _translate(path: Path, state: Arrays, config: str) -> Pretrained:
    state = {name.removeprefix("module."): array for name, array in state.items()}
    arrays = {
        name: array.transpose(2, 3, 1, 0) if array.ndim == 4 else array
        for name, array in state.items()
    }
    is_mmsegmentation = any(name.startswith("backbone.") for name in state)
    conventions = (
        _parse_mmsegmentation_config(path, config) if is_mmsegmentation else {"family": "timm"}
    )
    return translate_checkpoint(
        path, arrays, lambda name: _translate_name(name, state[name].ndim), _BINS, **conventions
    )


def _translate_name(name: str, rank: int) -> str | None:
    if _UNUSED.fullmatch(name):
        return None
    layer, _, field = name.removeprefix("backbone.").rpartition(".")
    for pattern, target_layer in _LAYERS.items():
        if match := re.fullmatch(pattern, layer):
            field = field if target_layer == "base/output" else _FIELDS.get(field, field)
            return f"{match.expand(target_layer)}/{'kernel' if rank == 4 else field}"
    return name


def _parse_mmsegmentation_config(path: Path, config: str) -> dict[str, Any]:
    """Returns the spec fields that shapes do not determine, from the file's training configuration."""

    def get_setting(name: str, default: str, value_pattern: str = r"'\w*'|\w+") -> str:
        match = re.search(rf"\b(?:{name})\s*=\s*({value_pattern})", config)
        return match[1] if match else default

    def get_numbers(name: str, default: str) -> tuple[float, ...]:
        return tuple(map(float, re.findall(r"[\d.]+", get_setting(name, default, r"[\[(][^\])]*"))))

    stages = get_numbers("strides", "1 2 1 1") + get_numbers("dilations", "1 1 2 4")
    check_argument(
        stages in _OUTPUT_STRIDES and get_numbers("pool_scales", "1 2 3 6") == _BINS,
        f"{path} was trained with strides, dilations or pool_scales that rlseg does not support.",
    )
    bgr = get_setting("bgr_to_rgb|to_rgb", "True") != "True"
    order = slice(None, None, -1 if bgr else 1)
    statistics = {"mean": get_numbers("mean", "")[order], "std": get_numbers("std", "")[order]}
    return {
        "family": "MMSegmentation",
        "output_stride": _OUTPUT_STRIDES[stages],
        "aligned": get_setting("align_corners", str("769x769" in path.name)) == "True",
        "gradual_dilation": get_setting("contract_dilation", str(not config)) == "True",
        "stride_in_first_conv": get_setting("style", "") == "'caffe'",
        "bgr": bgr,
        "pads_images": False,
        "dilates_second_conv": False,
        **{name: values for name, values in statistics.items() if len(values) == 3},
    }
