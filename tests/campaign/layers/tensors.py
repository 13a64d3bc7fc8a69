"""Dense layers, and layers that move, reduce or sort entries."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from tests.campaign import exact

LINEARS = {
    "linear": F.linear,
    "matmul": lambda x, weight, bias: x @ weight.t() + bias,
    "einsum": lambda x, weight, bias: torch.einsum("...i,oi->...o", x, weight) + bias,
    "mm": lambda x, weight, bias: (weight.mm(x.flatten(0, -2).t()).t() + bias).unflatten(0, x.shape[:-1]),
}


def linear(d, x, weight, bias):
    """weight·x + bias along the last axis, in one of the ways that exporters write it."""
    form = d.pick(
        "MatMul", "Gemm" if len(d.shape(x)) == 1 else "MatMul", "Einsum" if d.opset > 11 else "MatMul"
    )

    def write(g, x, weight, bias):
        if form == "Gemm":
            return g("Gemm", x, weight, bias, transB=1)
        if form == "Einsum":
            return g("Add", g("Einsum", x, weight, equation="...i,oi->...o"), bias)
        return g("Add", g("MatMul", x, weight.T.copy()), bias)

    return d.add(
        f"{form}({len(weight)})", [x], *(np.array(part, np.float32) for part in (weight, bias)),
        torch=d.pick(F.linear, F.linear, F.linear, LINEARS), onnx=write,
        exact=lambda x, weight, bias: exact.matmul(x, weight.T) + bias,
    )  # fmt: skip


def dense(d, x, width=None):
    inputs, gain = d.shape(x)[-1], d.gain(x)
    width = width or d.between(1, 6 if len(d.shape(x)) == 1 else 4)
    weight = d.weight((width, inputs), gain / math.sqrt(inputs))
    return linear(d, x, weight, d.offset((width,), gain * d.size(x)))


def scaled_gemm(d, x):
    if len(d.shape(x)) > 1:
        return None
    width, gain = d.between(1, 5), d.gain(x)
    alpha, beta = (float(np.float32(d.pick(1, -0.7, 3))) for _ in range(2))
    return d.add(
        f"Gemm({width}, {alpha:g}, {beta:g})", [x],
        d.weight((*d.shape(x), width), gain), d.offset(d.pick((), (width,), (1, width)), gain * d.size(x)),
        torch=lambda x, weight, bias: torch.addmm(bias, x, weight, alpha=alpha, beta=beta),
        onnx=lambda g, x, *weights: g("Gemm", g("Transpose", x), *weights, alpha=alpha, beta=beta, transA=1),
        exact=lambda x, weight, bias: exact.matmul(x, weight) * Fraction(alpha) + bias * Fraction(beta),
    )  # fmt: skip


def from_the_left(d, x):
    if len(d.shape(x)) < 2:
        return None
    return d.add(
        "MatMulLeft", [x], d.weight((d.between(1, 3), d.shape(x)[-2]), d.gain(x)),
        torch=lambda x, weight: weight @ x,
        onnx=lambda g, x, weight: g("MatMul", weight, x),
        exact=lambda x, weight: exact.matmul(weight, x),
    )  # fmt: skip


def reshape(d, x, shape=None):
    size = math.prod(d.shape(x))
    first = d.pick(*(n for n in range(1, size + 1) if size % n == 0))
    shape, batch = shape or d.pick((first, size // first), (1, first, size // first), (size,)), d.pick(0, -1)
    by_size = d.chance(0.1)

    def apply(x):
        return x.reshape(-1, *shape)

    def write(g, x):
        if by_size:
            return g("Reshape", g("Reshape", x, g("Reshape", g("Size", x), [1])), [-1, *shape])
        return g("Flatten", x) if len(shape) == 1 and batch else g("Reshape", x, [batch, *shape])

    in_torch = {
        "reshape": apply,
        "view": lambda x: x.contiguous().view(-1, *shape),
        "unflatten": lambda x: x.flatten(1).unflatten(1, shape),
        "_unsafe_view": lambda x: torch.ops.aten._unsafe_view(x.contiguous(), (len(x), *shape)),
        "squeeze": lambda x: x.reshape(-1, 1, *shape).squeeze(1),
    }
    return d.add(f"Reshape{shape}", [x], torch=in_torch, onnx=write, exact=apply)


def flatten(d, x):
    return x if len(d.shape(x)) == 1 else reshape(d, x, (math.prod(d.shape(x)),))


def transpose(d, x):
    order = [0, *(d.rng.permutation(len(d.shape(x))) + 1).tolist()]
    return d.add(
        f"Transpose({order})", [x],
        torch=lambda x: x.permute(order),
        onnx=lambda g, x: g("Transpose", x, perm=order),
        exact=lambda x: x.transpose(order),
    )  # fmt: skip


def select(d, x):
    """Slice, Gather and Tile."""
    axis = d.between(1, len(d.shape(x)))
    length, op = d.shape(x)[axis - 1], d.pick("Slice", "Gather", "Tile")
    start, step = d.between(-length, length - 1), d.pick(1, 2, -1, -2)
    repeats = [1 + (own == axis) for own in range(len(d.shape(x)) + 1)]
    chosen = {
        "Slice": list(range(length))[start::step],
        "Gather": d.rng.integers(-length, length, d.between(1, length + 1)).tolist(),
        "Tile": list(range(length)) * 2,
    }[op]

    def in_torch(x):
        key = slice(start, None, step) if op == "Slice" and step > 0 else chosen
        return x[(*[slice(None)] * axis, key)]

    def gathered(x):
        index = (torch.tensor(chosen) % length).view(-1, *[1] * (x.ndim - axis - 1))
        return x.gather(axis, index.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :]))

    spellings = {
        "Slice": {"index": in_torch},
        "Gather": {
            "index": in_torch,
            "index_select": lambda x: x.index_select(axis, torch.tensor(chosen) % length),
            "gather": gathered,
        },
        "Tile": {"repeat": lambda x: x.repeat(repeats), "tile": lambda x: x.tile(repeats)},
    }[op]

    def write(g, x):
        if op == "Slice":
            return g(op, x, [start], [step * 2**40], [axis], [step])
        return g(op, x, chosen, axis=axis) if op == "Gather" else g(op, x, repeats)

    return d.add(
        f"{op}({axis}, {chosen})", [x], torch=spellings, onnx=write, exact=lambda x: x.take(chosen, axis)
    )


# The opset from which the axes are an input, torch's function and the exact one.
REDUCTIONS = {
    "ReduceSum": (13, torch.sum, lambda x, axes: x.sum(axes, keepdims=True)),
    "ReduceMean": (18, torch.mean, exact.mean),
    "ReduceMax": (18, torch.amax, lambda x, axes: x.max(axes, keepdims=True)),
    "ReduceMin": (18, torch.amin, lambda x, axes: x.min(axes, keepdims=True)),
    "ReduceL1": (
        18,
        partial(torch.linalg.vector_norm, ord=1),
        lambda x, axes: abs(x).sum(axes, keepdims=True),
    ),
    "ReduceL2": (18, torch.linalg.vector_norm, lambda x, axes: exact.sqrt((x * x).sum(axes, keepdims=True))),
}


def reduce(d, x):
    rank, op = len(d.shape(x)), d.pick(*REDUCTIONS)
    axes = tuple(sorted((d.rng.permutation(rank)[: d.between(1, min(rank, 2))] + 1).tolist()))
    keep, (since, in_torch, exactly) = len(axes) == rank or d.chance(0.5), REDUCTIONS[op]
    spellings = {"axes": lambda x: in_torch(x, dim=axes, keepdim=keep)}
    if op in ("ReduceMax", "ReduceMin") and len(axes) == 1:
        largest = op == "ReduceMax"
        spellings["axis"] = lambda x: (torch.max if largest else torch.min)(x, *axes, keep).values
        spellings["aminmax"] = lambda x: x.aminmax(dim=axes[0], keepdim=keep)[largest]
    return d.add(
        f"{op}({axes}, {keep})", [x],
        torch=spellings,
        onnx=lambda g, x: g.with_axes(op, x, axes, since, keepdims=int(keep)),
        exact=lambda x: exactly(x, axes) if keep else exactly(x, axes).squeeze(axes),
    )  # fmt: skip


def max_min(d, x):
    axis = d.between(1, len(d.shape(x)))
    if d.shape(x)[axis - 1] % 2:
        return None

    half = d.shape(x)[axis - 1] // 2

    def joined(halves):
        return torch.cat([torch.maximum(*halves), torch.minimum(*halves)], axis)

    in_torch = {
        "chunk": lambda x: joined(x.chunk(2, axis)),
        "split": lambda x: joined(x.split(half, axis)),
        "split_with_sizes": lambda x: joined(x.split([half, half], axis)),
        "narrow": lambda x: joined([x.narrow(axis, start, half) for start in (0, half)]),
        "unbind": lambda x: joined(x.unflatten(axis, (2, half)).unbind(axis)),
    }

    def write(g, x):
        halves = g("Split", x, outputs=2, axis=axis, **({"num_outputs": 2} if g.opset >= 18 else {}))
        return g("Concat", g("Max", *halves), g("Min", *halves), axis=axis)

    def exactly(x):
        halves = np.split(x, 2, axis)
        return np.concatenate([np.maximum(*halves), np.minimum(*halves)], axis)

    return d.add(f"MaxMin({axis})", [x], torch=in_torch, onnx=write, exact=exactly)


def top(d, x):
    length, largest = d.shape(x)[-1], d.chance(0.5)
    if length > 5:
        return None
    count, sign = d.between(1, length), -1 if largest else 1

    def write(g, x):
        ordered, _ = g("TopK", x, [length], outputs=2, largest=int(largest))
        return g("Slice", ordered, [0], [count], [-1])

    return d.add(
        f"TopK({count}, {largest})", [x],
        torch={
            "topk": lambda x: x.topk(count, largest=largest).values,
            "sort": lambda x: x.sort(descending=largest).values[..., :count],
            "msort": lambda x: (x.transpose(0, -1) * sign).msort().transpose(0, -1)[..., :count] * sign,
        },
        onnx=write,
        exact=lambda x: np.sort(x)[..., :: -1 if largest else 1][..., :count],
    )  # fmt: skip


LAYERS = (
    scaled_gemm,
    from_the_left,
    reshape,
    transpose,
    select,
    select,
    reduce,
    reduce,
    max_min,
    max_min,
    top,
)
