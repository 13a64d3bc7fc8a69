"""Works out, at import, the nodes that do not depend on the values of the model's input."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from certgsvd.frontends.onnx.call import Call
from certgsvd.frontends.onnx.sizes import LONGEST_SHAPE, known_shape

EXACT_OPS = frozenset({
    "Abs", "And", "Ceil", "Clip", "Concat", "ConstantOfShape", "Equal", "Expand", "Flatten", "Floor",
    "Gather", "Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "Min", "Neg", "Not",
    "Or", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round", "Sign", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
ROUNDING_OPS = frozenset({
    "Add", "Cast", "Cos", "DequantizeLinear", "Div", "Exp", "Gemm", "Log", "MatMul", "Mod", "Mul", "Pow",
    "Range", "Reciprocal", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "Sigmoid", "Sin", "Softplus",
    "Sqrt", "Sub", "Tanh",
})  # fmt: skip
FOLDED_OPS = EXACT_OPS | ROUNDING_OPS

DISPUTED = "runtimes disagree on this constant; store its value in the model, as a simplifier does"
LARGEST_INT32 = 2**31 - 1

LITERAL_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def literal(call: Call) -> list[np.ndarray]:
    if len(call.node.attribute) != 1:
        call.refuse("a Constant must have one value; export the model again")
    if (tensor := call.attribute("value")) is not None:
        return [numpy_helper.to_array(tensor)]
    values = ((call.attribute(name), dtype) for name, dtype in LITERAL_TYPES.items())
    return [np.array(value, dtype) for value, dtype in values if value is not None]


def shape(call: Call) -> np.ndarray:
    (operand,) = call.all_operands()
    return np.array(operand.shape[call.attribute("start") : call.attribute("end")], np.int64)


def size(call: Call) -> np.ndarray:
    (operand,) = call.all_operands()
    return np.array(operand.size, np.int64)


def fold(call: Call) -> list[np.ndarray]:
    """The node's outputs, from the onnx package's reference implementation."""
    from onnx.reference import ReferenceEvaluator

    constants = (call.constant(position) for position in range(len(call.operands)))
    feed = {name: c for name, c in zip(call.node.input, constants, strict=True) if c is not None}
    if _is_disputed(call):
        call.refuse(DISPUTED)
    inferred = _inferred_types(call, feed)
    for declared in inferred.values():
        call.builder.budget.fold(
            call.layer, known_shape(declared), sum(value.size for value in feed.values())
        )
    for name in call.schema.attributes:
        call.attribute(name)
    inputs = [helper.make_empty_tensor_value_info(name) for name in feed]
    outputs = [helper.make_empty_tensor_value_info(name) for name in call.node.output]
    evaluator = ReferenceEvaluator(
        helper.make_graph([call.node], "fold", inputs, outputs), {"": call.version}
    )
    with np.errstate(all="ignore"):
        results = [np.asarray(result) for result in evaluator.run(None, feed)]
    for name, result in zip(call.node.output, results, strict=True):
        if name in inferred and not _fits(result, inferred[name]):
            call.refuse(DISPUTED)
    if _may_have_rounded(call, feed, results[0]):
        call.builder.assume(
            "Constants that the model works out from others are taken as rounded to its own precision."
        )
    return results


def _may_have_rounded(call: Call, feed: dict[str, np.ndarray], result: np.ndarray) -> bool:
    if call.node.op_type in EXACT_OPS or result.dtype.kind in "biu":
        return False
    source = feed[call.node.input[0]]
    return call.node.op_type != "Cast" or not np.array_equal(result.astype(source.dtype), source)


def _inferred_types(call: Call, feed: dict[str, np.ndarray]) -> dict[str, onnx.TypeProto]:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feed.items()
    }
    values = {name: numpy_helper.from_array(v, name) for name, v in feed.items() if v.size <= LONGEST_SHAPE}
    opsets = [helper.make_opsetid("", call.version)]
    return onnx.shape_inference.infer_node_outputs(call.schema, call.node, types, values, None, opsets)


def _fits(result: np.ndarray, declared: onnx.TypeProto) -> bool:
    """The reference strays from the specification in places, as on an Unsqueeze with unsorted axes."""
    axes = declared.tensor_type.shape.dim
    if not declared.tensor_type.HasField("shape"):
        return True
    return len(axes) == result.ndim and all(
        axis.dim_value == length
        for axis, length in zip(axes, result.shape, strict=True)
        if axis.HasField("dim_value")
    )


def _is_disputed(call: Call) -> bool:
    """To onnxruntime, no axes are all axes, and a reversed slice up to the largest integer is not empty."""
    if call.node.op_type == "Squeeze":
        return call.setting("axes", 1) == []
    if call.node.op_type == "Slice":
        ends = zip(call.setting("ends", 2, []), call.setting("steps", 4, []), strict=False)
        return any(end >= LARGEST_INT32 and step < 0 for end, step in ends)
    return False
