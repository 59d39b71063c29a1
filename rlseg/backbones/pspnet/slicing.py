"""Initializes a narrow ResNet from the most important channels of a pretrained one."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from rlseg.backbones.pretrained import Arrays


def slice_channels(arrays: Arrays, variables: Mapping[str, tf.Variable]) -> Arrays:
    """Returns `arrays`, with each ResNet layer sliced to its shape in `variables`."""
    layers = [
        name.removesuffix("/kernel")
        for name in variables
        if re.search(r"/st(em|age)\d.*kernel", name)
    ]
    if any(f"{layer}/kernel" not in arrays for layer in layers):
        return arrays
    connections = _trace_connections(layers)
    # A channel's importance is the scale of the norms that write it, times its readers' kernel norm.
    output_scales: dict[str, np.ndarray | float] = defaultdict(float)
    input_norms: dict[str, np.ndarray | float] = defaultdict(lambda: 1e-9)
    for layer, (source, target) in connections.items():
        output_scales[target] += np.abs(arrays[f"{layer}/scale"])
        input_norms[source] += np.sqrt(np.square(arrays[f"{layer}/kernel"]).sum((0, 1, 3)))
    kept_channels = {"image": np.arange(3)}
    sliced_arrays = {}
    for layer, (source, target) in connections.items():
        channel_count = variables[f"{layer}/kernel"].shape[-1]
        kept_channels[target] = np.sort(
            np.argsort(-output_scales[target] * input_norms[target])[:channel_count]
        )
        for name in (name for name in arrays if name.rpartition("/")[0] == layer):
            array = arrays[name][..., kept_channels[target]]
            sliced_arrays[name] = array[:, :, kept_channels[source]] if array.ndim == 4 else array
    return arrays | sliced_arrays


def _trace_connections(layers: list[str]) -> dict[str, tuple[str, str]]:
    """Returns the names of each layer's input and output maps. Maps that are summed share a name."""
    blocks = defaultdict(list)
    for layer in layers:
        blocks[layer.rpartition("/")[0]].append(layer)
    connections: dict[str, tuple[str, str]] = {}
    input_map = "image"
    for block, block_layers in blocks.items():
        shortcut = f"{block}/shortcut"
        main_path = [m for m in block_layers if not m.endswith("shortcut")]
        output_map = input_map if "stage" in block and shortcut not in block_layers else block
        maps = [input_map, *main_path[:-1], output_map]
        connections |= {
            layer: (maps[index], maps[index + 1]) for index, layer in enumerate(main_path)
        }
        if shortcut in block_layers:
            connections[shortcut] = (input_map, output_map)
        input_map = output_map
    return connections
