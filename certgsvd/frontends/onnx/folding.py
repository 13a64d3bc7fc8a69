"""Works out, at import, the nodes that do not depend on the values of the model's input."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from certgsvd.frontends.builder import MAX_TENSOR_SIZE
from certgsvd.frontends.onnx.call import Call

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

LITERAL_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
# No shape has more entries, so shape inference needs no values of longer tensors.
LONGEST_SHAPE = 64


def literal(call: Call) -> list[np.ndarray]:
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
    _check_output_sizes(call, feed)
    for name in call.schema.attributes:
        call.attribute(name)
    inputs = [helper.make_empty_tensor_value_info(name) for name in feed]
    outputs = [helper.make_empty_tensor_value_info(name) for name in call.node.output]
    evaluator = ReferenceEvaluator(
        helper.make_graph([call.node], "fold", inputs, outputs), {"": call.version}
    )
    with np.errstate(all="ignore"):
        results = [np.asarray(result) for result in evaluator.run(None, feed)]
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


def _check_output_sizes(call: Call, feed: dict[str, np.ndarray]) -> None:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feed.items()
    }
    values = {name: numpy_helper.from_array(v, name) for name, v in feed.items() if v.size <= LONGEST_SHAPE}
    opsets = [helper.make_opsetid("", call.version)]
    for output in onnx.shape_inference.infer_node_outputs(
        call.schema, call.node, types, values, None, opsets
    ).values():
        sizes = [axis.dim_value for axis in output.tensor_type.shape.dim]
        if math.prod(sizes) > MAX_TENSOR_SIZE:
            call.builder.check_size(sizes)
