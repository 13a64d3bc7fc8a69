"""Lowerings of matrix products, sums, and scaling by constants."""

from collections.abc import Sequence
from functools import reduce as fold_left

import numpy as np
from torch import Tensor

from certgsvd.frontends import layers
from certgsvd.frontends.builder import Value
from certgsvd.frontends.onnx import gates
from certgsvd.frontends.onnx.call import Call, Operand, exact
from certgsvd.graph import ops

PRODUCT_REFUSAL = "a product of two computed tensors is not supported; export the model up to this layer"


def gemm(call: Call) -> Value:
    """alpha·A·B + beta·C. The factors stay apart from the weights, since merging them would round."""
    builder, addend = call.builder, call.operand(2)
    a, b = (_matrix(call, position, flag) for position, flag in enumerate(("transA", "transB")))
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    y = _product(call, a, b)
    if alpha != 1:
        y = builder.affine(y, scale=alpha)
    if addend is None or beta == 0:
        return y
    if not isinstance(addend, np.ndarray):
        return builder.add(y, addend if beta == 1 else builder.affine(addend, scale=beta))
    if beta != 1:
        return builder.affine(builder.affine(y, divisor=beta, shift=exact(addend)), scale=beta)
    return _with_bias(call, y, exact(addend)) or builder.affine(y, shift=exact(addend))


def matmul(call: Call) -> Value:
    return _product(call, *call.all_operands())


def add(call: Call) -> Value:
    """A constant added to a MatMul becomes that layer's bias."""
    a, b = call.all_operands()
    for product, constant, source in zip((a, b), (b, a), call.producers, strict=True):
        if source and source.node.op_type == "MatMul" and isinstance(constant, np.ndarray):
            assert not isinstance(product, np.ndarray)
            if fused := _with_bias(call, product, exact(constant)):
                return fused
    return total(call)


def total(call: Call) -> Value:
    computed, constants = call.computed_and_constants()
    y = fold_left(call.builder.add, computed)
    for constant in constants:
        y = call.builder.affine(y, shift=constant)
    return y


def mean(call: Call) -> Value:
    return call.builder.affine(total(call), divisor=float(len(call.all_operands())))


def subtract(call: Call) -> Value:
    a, b = call.all_operands()
    if isinstance(b, np.ndarray):
        return call.builder.affine(call.x, center=exact(b))
    if isinstance(a, np.ndarray):
        return call.builder.affine(b, scale=-1.0, shift=exact(a))
    return call.builder.add(a, call.builder.affine(b, scale=-1.0))


def multiply(call: Call) -> Value:
    computed, constants = call.computed_and_constants()
    if not constants:
        return gates.self_gated(call.builder, *computed) or call.refuse(PRODUCT_REFUSAL)
    (x,), (factor,) = computed, constants
    return call.builder.affine(x, scale=factor)


def divide(call: Call) -> Value:
    divisor = call.weight(1)
    return call.builder.affine(call.x, divisor=divisor)


def negate(call: Call) -> Value:
    return call.builder.affine(call.x, scale=-1.0)


def reduce(call: Call, mean: bool) -> Value:
    axes: Sequence[int] = call.setting("axes", 1, [])
    if not call.attribute("noop_with_empty_axes") and not axes:
        axes = range(len(call.x.shape))
    return layers.reduce_sum(call.builder, call.x, axes, bool(call.attribute("keepdims")), mean)


def _matrix(call: Call, position: int, transposed: str) -> Operand:
    operand = call.operand(position)
    if operand is None or len(operand.shape) != 2:
        call.refuse("Gemm needs two matrices; check --input-shape")
    if not call.attribute(transposed):
        return operand
    return operand.T if isinstance(operand, np.ndarray) else call.builder.rearrange(operand, Tensor.t)


def _product(call: Call, a: Operand, b: Operand) -> Value:
    """numpy's matmul of a computed tensor and one constant matrix or vector, in either order."""
    if isinstance(b, np.ndarray) and not isinstance(a, np.ndarray):
        x, constant, axis = a, b.swapaxes(-1, -min(b.ndim, 2)), -1
    elif isinstance(a, np.ndarray) and not isinstance(b, np.ndarray):
        x, constant, axis = b, a, -min(len(b.shape), 2)
    else:
        call.refuse(PRODUCT_REFUSAL)
    if any(length != 1 for length in constant.shape[:-2]):
        call.refuse("a product with a stack of matrices is not supported; write it as a grouped convolution")
    y = call.builder.dense(x, exact(constant).reshape(-1, constant.shape[-1]), axis=axis)
    shape = list(y.shape)
    if constant.ndim == 1:
        del shape[axis]
    leading = constant.ndim - max(len(x.shape), 2)
    return call.builder.reshape(y, [1] * leading + shape)


def _with_bias(call: Call, y: Value, constant: Tensor) -> Value | None:
    """y + constant as one dense layer, if y is one with no bias and the constant can be its bias."""
    if not isinstance(y.op, ops.Dense) or y.op.bias is not None or constant.ndim > len(y.shape):
        return None
    shape = (1,) * (len(y.shape) - constant.ndim) + tuple(constant.shape)
    if shape[y.op.axis] != constant.numel():
        return None
    builder = call.builder
    builder.layer = y.name
    bias = constant.reshape(-1).expand(len(y.op.weight))
    return builder.dense(builder.source(y), y.op.weight, bias, y.op.axis)
