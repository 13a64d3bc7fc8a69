"""The table from ONNX op to lowering, and the pass that applies it to each node."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.graph import Graph
from certgsvd.faults import raise_if_no_memory
from certgsvd.frontends import pending
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.onnx import (
    activations,
    arithmetic,
    folding,
    masks,
    movement,
    norms,
    recurrent,
    reductions,
    resize,
    scikit,
    windows,
)
from certgsvd.frontends.onnx.call import Call, Lowering, Operand
from certgsvd.frontends.onnx.model_file import STANDARD_DOMAINS, opset_of
from certgsvd.frontends.onnx.names import LayerNames
from certgsvd.frontends.onnx.signature import Signature
from certgsvd.frontends.onnx.sizes import SHAPE_READERS, check_sizes

LOWERINGS: dict[str, Lowering] = {
    "Constant": folding.literal,
    "Shape": folding.shape,
    "Size": folding.size,
    "Gemm": arithmetic.gemm,
    "MatMul": arithmetic.matmul,
    "Einsum": arithmetic.contract,
    "Add": arithmetic.add,
    "Sum": arithmetic.total,
    "Mean": arithmetic.mean,
    "Sub": arithmetic.subtract,
    "Mul": arithmetic.multiply,
    "Div": arithmetic.divide,
    "Neg": arithmetic.negate,
    "ReduceSum": partial(reductions.reduce_sum, mean=False),
    "ReduceMean": partial(reductions.reduce_sum, mean=True),
    "ReduceL1": reductions.reduce_l1,
    "LpNormalization": reductions.unit_vectors,
    "ReduceL2": reductions.reduce_l2,
    "ReduceMax": partial(reductions.reduce_extreme, largest=True),
    "ReduceMin": partial(reductions.reduce_extreme, largest=False),
    "Pow": arithmetic.power,
    "Sqrt": partial(arithmetic.fixed_power, exponent=0.5),
    "Reciprocal": partial(arithmetic.fixed_power, exponent=-1),
    "Attention": masks.attend,
    "Where": masks.where,
    "IsNaN": masks.is_nan,
    "RNN": recurrent.rnn,
    "GRU": recurrent.gru,
    "LSTM": recurrent.lstm,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "LpPool": windows.l2_pool,
    "GlobalLpPool": windows.global_l2_pool,
    "GlobalMaxPool": windows.global_max_pool,
    "GlobalAveragePool": windows.global_average_pool,
    "BatchNormalization": norms.batch_norm,
    "LayerNormalization": partial(norms.layer_norm, centered=True),
    "RMSNormalization": partial(norms.layer_norm, centered=False),
    "GroupNormalization": norms.group_norm,
    "InstanceNormalization": norms.instance_norm,
    "Softmax": partial(norms.softmax, log=False),
    "LogSoftmax": partial(norms.softmax, log=True),
    "Relu": partial(activations.plain, kind="relu"),
    "Tanh": partial(activations.plain, kind="tanh"),
    "Sigmoid": partial(activations.plain, kind="sigmoid"),
    "Sin": partial(activations.plain, kind="sin"),
    "Cos": partial(activations.plain, kind="cos"),
    "Exp": partial(activations.plain, kind="exp"),
    "Log": partial(activations.plain, kind="log"),
    "Softplus": partial(activations.plain, kind="softplus"),
    "Mish": partial(activations.plain, kind="mish"),
    "HardSwish": partial(activations.plain, kind="hardswish"),
    "LeakyRelu": partial(activations.with_alpha, kind="leaky_relu"),
    "Elu": partial(activations.with_alpha, kind="elu"),
    "PRelu": activations.prelu,
    "Abs": activations.absolute,
    "Selu": activations.selu,
    "Celu": activations.celu,
    "Gelu": activations.gelu,
    "Erf": partial(activations.plain, kind=pending.ERF),
    "Sign": partial(activations.plain, kind=pending.SIGN),
    "Swish": activations.swish,
    "HardSigmoid": activations.hard_sigmoid,
    "Clip": activations.clip,
    "Min": partial(reductions.extreme, largest=False),
    "Max": partial(reductions.extreme, largest=True),
    "TopK": reductions.sort,
    "Identity": movement.identity,
    "Dropout": movement.dropout,
    "Cast": movement.cast,
    "Reshape": movement.reshape,
    "Flatten": movement.flatten,
    "Squeeze": movement.squeeze,
    "Unsqueeze": movement.unsqueeze,
    "Transpose": movement.transpose,
    "Expand": movement.expand,
    "Tile": movement.tile,
    "DepthToSpace": movement.depth_to_space,
    "SpaceToDepth": movement.space_to_depth,
    "Concat": movement.concat,
    "Split": movement.split,
    "Slice": movement.take_slice,
    "Gather": movement.gather,
    "Pad": movement.pad,
    "Resize": resize.resize,
    "Upsample": resize.resize,
}

WAYS_OUT = {
    **dict.fromkeys(("If", "Loop", "Scan"), "export the model without control flow"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "export the model up to its scores"),
    "QuantizeLinear": "export the model before quantization",
}

# What torch, numpy and onnx raise on attributes and shapes that contradict each other.
MISFITS = (
    ArithmeticError, LookupError, RuntimeError, TypeError, ValueError,
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError,
)  # fmt: skip


def lower(
    model: onnx.ModelProto, signature: Signature, builder: Builder, x: Value
) -> tuple[Graph, dict[str, str]]:
    """The graph of the model applied to `x`, and the layer behind each tensor that depends on `x`."""
    check_sizes(model, signature)
    tensors: dict[str, Operand] = {signature.name: x, **{t.name: _stored(t) for t in model.graph.initializer}}
    producers: dict[str, Call] = {}
    names, opset = LayerNames(model.graph.node), opset_of(model)
    for node in model.graph.node:
        builder.layer = names.suggest(node)
        operands = [_operand(name, tensors, builder) if name else None for name in node.input]
        computed = any(operand is not None and not isinstance(operand, np.ndarray) for operand in operands)
        if computed and node.op_type not in SHAPE_READERS:
            builder.layer = names.take(node)
        lowering, schema = _look_up(node, opset, computed, builder)
        sources = [producers.get(name) for name in node.input]
        call = Call(node, schema, builder.layer, builder, signature, operands, sources)
        for name, result in zip(node.output, _apply(lowering, call), strict=False):
            tensors[name] = result
            if name and not isinstance(result, np.ndarray):
                producers[name] = call
    output = _operand(model.graph.output[0].name, tensors, builder)
    if isinstance(output, np.ndarray):
        builder.refuse("the model's output does not depend on its input; export it again")
    graph = builder.finish(output)
    pending.refuse_leftovers(graph)
    return graph, {name: call.layer for name, call in producers.items()}


def _stored(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except MISFITS as error:
        raise_if_no_memory(error)
        raise InputError(
            f"the weight {tensor.name!r} is damaged; download or export the model again"
        ) from error


def _operand(name: str, tensors: dict[str, Operand], builder: Builder) -> Operand:
    if name not in tensors:
        builder.refuse(
            f"{name!r} is not computed before it is used, or is a side output such as a pool's indices; "
            "export the model without it"
        )
    return tensors[name]


def _look_up(
    node: onnx.NodeProto, opset: int, computed: bool, builder: Builder
) -> tuple[Lowering, onnx.defs.OpSchema]:
    op = node.op_type
    if node.domain == scikit.DOMAIN:
        if op not in scikit.LOWERINGS:
            builder.refuse(
                f"the op {op} is not supported; of scikit-learn, take scalers, linear models and MLPs"
            )
        return scikit.LOWERINGS[op], onnx.defs.get_schema(op, 1, scikit.DOMAIN)
    if node.domain not in STANDARD_DOMAINS:
        builder.refuse(
            f"the op {op} of domain {node.domain!r} is not supported; export with standard ONNX ops"
        )
    lowering = folding.fold if not computed and op in folding.FOLDED_OPS else LOWERINGS.get(op)
    if lowering is None:
        way_out = WAYS_OUT.get(op, "replace it with a supported op, or export the model up to it")
        builder.refuse(f"the op {op} is not supported; {way_out}")
    if not onnx.defs.has(op, opset) or onnx.defs.get_schema(op, opset).deprecated:
        builder.refuse(f"the op {op} is not valid in opset {opset}; export with the newest opset")
    return lowering, onnx.defs.get_schema(op, opset)


def _apply(lowering: Lowering, call: Call) -> Sequence[Operand]:
    try:
        results = lowering(call)
    except MISFITS as error:
        raise_if_no_memory(error)
        shapes = [operand.shape for operand in call.operands if operand is not None]
        raise UnsupportedModel(
            call.layer,
            f"this {call.node.op_type} does not fit inputs of shapes {shapes}; check --input-shape, "
            "or export the model again",
        ) from error
    call.require_all_read()
    return results if isinstance(results, Sequence) else [results]
