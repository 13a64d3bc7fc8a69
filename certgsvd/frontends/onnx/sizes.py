"""Refuses a model that is too large, from the shapes that can be inferred without running it."""

import math

import onnx
from onnx import helper

from certgsvd.frontends.limits import Budget
from certgsvd.frontends.onnx.names import LayerNames
from certgsvd.frontends.onnx.signature import Signature

# No shape has more entries, so shape inference needs no values of longer tensors.
LONGEST_SHAPE = 64
SHAPE_READERS = ("Shape", "Size")


def check_sizes(model: onnx.ModelProto, signature: Signature) -> None:
    shapes, budget = _inferred_shapes(model, signature), Budget(signature.batch or 1)
    names, computed = LayerNames(model.graph.node), {signature.name}
    for node in model.graph.node:
        layer, results = names.suggest(node), [shapes[name] for name in node.output if name in shapes]
        constants = sum(math.prod(shapes.get(name, [0])) for name in node.input if name not in computed)
        if node.op_type not in SHAPE_READERS and not computed.isdisjoint(node.input):
            computed.update(filter(None, node.output))
            budget.weigh(layer, constants)
            for shape in results:
                budget.compute(layer, shape)
        elif node.op_type != "Constant":
            for shape in results:
                budget.fold(layer, shape, constants)


def known_shape(declared: onnx.TypeProto) -> list[int]:
    """A length that is not known counts as 1, and one that makes no sense as 0: the lowering says why."""
    axes = declared.tensor_type.shape.dim
    return [max(axis.dim_value, 0) if axis.HasField("dim_value") else 1 for axis in axes]


def _inferred_shapes(model: onnx.ModelProto, signature: Signature) -> dict[str, list[int]]:
    """On a copy without the large weights, which inference would serialise and parse again."""
    element, stored = model.graph.input[0].type.tensor_type.elem_type, model.graph.initializer
    inputs = [helper.make_tensor_value_info(signature.name, element, signature.shape(signature.batch or 1))]
    large = [tensor for tensor in stored if math.prod(tensor.dims) > LONGEST_SHAPE]
    small = [tensor for tensor in stored if math.prod(tensor.dims) <= LONGEST_SHAPE]
    inputs += [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    outline = helper.make_model(
        helper.make_graph(model.graph.node, "outline", inputs, [], small), opset_imports=model.opset_import
    )
    try:
        inferred = onnx.shape_inference.infer_shapes(outline).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return {}  # The lowering names the node that does not fit.
    return {tensor.name: list(tensor.dims) for tensor in stored} | {
        entry.name: known_shape(entry.type) for entry in inferred
    }
