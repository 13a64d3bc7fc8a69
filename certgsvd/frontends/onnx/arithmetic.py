"""Lowerings of matrix products, sums, products, quotients and powers."""

import math
from functools import reduce as fold_left

import numpy as np
import torch
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.frontends import einsum, entrywise, layers, spelled_norms
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.onnx import masks
from certgsvd.frontends.onnx.call import Call, Operand, exact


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


def contract(call: Call) -> Value:
    operands = [exact(part) if isinstance(part, np.ndarray) else part for part in call.all_operands()]
    return einsum.einsum(call.builder, call.attribute("equation"), operands)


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
        x, y = y, masks.shifted(call.builder, y, constant)
        spelled_norms.note_shift(call.builder, y, x, constant)
    return y


def mean(call: Call) -> Value:
    return call.builder.affine(total(call), divisor=float(len(call.all_operands())))


def subtract(call: Call) -> Value:
    a, b = call.all_operands()
    if isinstance(b, np.ndarray):
        return call.builder.affine(call.x, center=exact(b))
    if isinstance(a, np.ndarray):
        return call.builder.affine(b, scale=-1.0, shift=exact(a))
    return spelled_norms.difference(call.builder, a, b)


def multiply(call: Call) -> Value:
    computed, constants = call.computed_and_constants()
    if not constants:
        return entrywise.multiply(call.builder, *computed)
    (x,), (factor,) = computed, constants
    return call.builder.affine(x, scale=factor)


def divide(call: Call) -> Value:
    a, b = call.all_operands()
    if isinstance(b, np.ndarray):
        return call.builder.affine(call.x, divisor=exact(b))
    return entrywise.divide(call.builder, exact(a) if isinstance(a, np.ndarray) else a, b)


def power(call: Call) -> Value:
    exponents = call.weight(1)
    exponent = float(exponents.flatten()[0])
    if (exponents != exponent).any():
        call.refuse("its exponents differ; use one for all entries")
    return call.builder.broadcast(fixed_power(call, exponent), exponents.shape)


def fixed_power(call: Call, exponent: float) -> Value:
    return entrywise.power(call.builder, call.x, exponent)


def negate(call: Call) -> Value:
    return call.builder.affine(call.x, scale=-1.0)


def _matrix(call: Call, position: int, transposed: str) -> Operand:
    operand = call.operand(position)
    if operand is None or len(operand.shape) != 2:
        call.refuse("Gemm needs two matrices; check --input-shape")
    if not call.attribute(transposed):
        return operand
    return operand.T if isinstance(operand, np.ndarray) else call.builder.rearrange(operand, Tensor.t)


def _product(call: Call, a: Operand, b: Operand) -> Value:
    """numpy's matmul of two tensors, of which one or both are computed."""
    if isinstance(b, np.ndarray) and not isinstance(a, np.ndarray):
        x, constant, axis = a, b.swapaxes(-1, -min(b.ndim, 2)), -1
    elif isinstance(a, np.ndarray) and not isinstance(b, np.ndarray):
        x, constant, axis = b, a, -min(len(b.shape), 2)
    else:
        assert not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray)
        return einsum.matmul(call.builder, a, b)
    if any(length != 1 for length in constant.shape[:-2]):
        return _with_stack(call.builder, x, exact(constant), axis)
    y = call.builder.dense(x, exact(constant).reshape(-1, constant.shape[-1]), axis=axis)
    shape = list(y.shape)
    if constant.ndim == 1:
        del shape[axis]
    leading = constant.ndim - max(len(x.shape), 2)
    return call.builder.reshape(y, [1] * leading + shape)


def _with_stack(builder: Builder, x: Value, weights: Tensor, axis: int) -> Value:
    """Each matrix (out × in) of the stack along the axis of its own part of x: a grouped convolution."""
    is_vector = len(x.shape) == 1
    if is_vector:
        x, axis = builder.reshape(x, (x.size, 1)), -2
    leading, (outputs, inputs) = torch.broadcast_shapes(x.shape[:-2], weights.shape[:-2]), weights.shape[-2:]
    groups, x = math.prod(leading), builder.broadcast(x, (*leading, 1, 1))
    builder.check_size((groups, outputs, inputs))
    columns = builder.rearrange(x, lambda t: t.movedim(axis, -2).reshape(1, groups * x.shape[axis], -1))
    kernel = weights.expand(*leading, outputs, inputs).reshape(groups * outputs, inputs, 1)
    y = layers.conv(builder, columns, kernel, None, stride=[1], dilation=[1], margins=[(0, 0)], groups=groups)
    if is_vector:
        return builder.reshape(y, (*leading, outputs))
    return builder.rearrange(y, lambda positions: positions.reshape(*leading, outputs, -1).movedim(-2, axis))


def _with_bias(call: Call, y: Value, constant: Tensor) -> Value | None:
    """y + constant as one dense layer, if y is one with no bias and the constant can be its bias."""
    if not isinstance(y.op, ops.Dense) or y.op.bias is not None or constant.ndim > len(y.shape):
        return None
    shape = (1,) * (len(y.shape) - constant.ndim) + tuple(constant.shape)
    if shape[y.op.axis] != constant.numel() or (constant <= masks.LOWEST_FINITE).any():
        return None
    builder = call.builder
    builder.layer = y.name
    bias = constant.reshape(-1).expand(len(y.op.weight))
    return builder.dense(builder.source(y), y.op.weight, bias, y.op.axis)
