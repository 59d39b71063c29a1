"""Equivalent rewrites of a converted ONNX graph, which OpenVINO needs to load and run it."""

import numpy as np
import onnx

_CONTROL_INPUT_COUNT = 2  # the trip count and the condition


def hoist_loop_invariants(graph: onnx.GraphProto) -> None:
    """Makes each `Loop` body in `graph` read its invariant tensors from the enclosing scope.

    tf2onnx passes them as loop-carried values that are both an input and an output of the body,
    which OpenVINO rejects.
    """
    used_names = {name for node in graph.node for name in node.input}
    used_names.update(output.name for output in graph.output)
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        body = onnx.helper.get_node_attr_value(loop, "body")
        for output_index in reversed(range(len(loop.input) - _CONTROL_INPUT_COUNT)):
            input_index = output_index + _CONTROL_INPUT_COUNT
            body_output_index = output_index + 1  # the body's first output is the condition
            name = body.input[input_index].name
            is_invariant = body.output[body_output_index].name == name
            if is_invariant and loop.output[output_index] not in used_names:
                alias = onnx.helper.make_node("Identity", [loop.input[input_index]], [name])
                body.node.insert(0, alias)
                del loop.input[input_index], body.input[input_index]
                del loop.output[output_index], body.output[body_output_index]


def expand_matmul_inputs(graph: onnx.GraphProto) -> None:
    """Broadcasts the left operand explicitly in each `MatMul` by a batch of constant matrices.

    OpenVINO's CPU plugin fuses these into a layer that does not broadcast the batch dimension.
    """
    shapes = {initializer.name: initializer.dims for initializer in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "MatMul" and len(shapes.get(node.input[1], ())) == 3:
            shape_name = f"{node.output[0]}/batch_shape"
            expanded_name = f"{node.output[0]}/expanded"
            batch_shape = np.array([shapes[node.input[1]][0], 1, 1], np.int64)
            graph.initializer.append(onnx.numpy_helper.from_array(batch_shape, shape_name))
            expand = onnx.helper.make_node("Expand", [node.input[0], shape_name], [expanded_name])
            node.input[0] = expanded_name
            graph.node.insert(index, expand)


def replace_reciprocals(graph: onnx.GraphProto) -> None:
    """Replaces each `Reciprocal` by a `Pow` with exponent -1.

    OpenVINO's CPU plugin can fuse a `Reciprocal` into the preceding reduction and then omit it,
    which silently corrupts layer normalisation.
    """
    for node in graph.node:
        if node.op_type == "Reciprocal":
            exponent_name = f"{node.output[0]}/exponent"
            exponent = np.array(-1, np.float32)
            graph.initializer.append(onnx.numpy_helper.from_array(exponent, exponent_name))
            node.op_type = "Pow"
            node.input.append(exponent_name)
