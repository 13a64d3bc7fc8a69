"""Sines, and ops with poles, whose arguments a bounded curve keeps clear of those."""

import operator
from functools import partial

import mpmath
import numpy as np
import torch
import torch.nn.functional as F

from tests.campaign import exact
from tests.campaign.draft import single
from tests.campaign.layers import pointwise

FUNCTIONS = {
    "Sin": (torch.sin, exact.curve(mpmath.sin)),
    "Cos": (torch.cos, exact.curve(mpmath.cos)),
    "Exp": (torch.exp, exact.exp),
    "Log": (torch.log, exact.log),
    "Sqrt": (torch.sqrt, exact.sqrt),
    "Reciprocal": (torch.reciprocal, lambda x: 1 / x),
}


def _applied(d, x, op):
    return d.add(op, [x], torch=FUNCTIONS[op][0], onnx=lambda g, x: g(op, x), exact=FUNCTIONS[op][1])


def _shifted(d, x, shift):
    bounded = pointwise.curve(d, x, d.pick("Tanh", "Sigmoid"))
    return pointwise.with_constant(d, bounded, "Add", np.array(shift, np.float32))


def _positive(d, x):
    return _shifted(d, x, d.pick(1.01, 1.5, 30))


def wave(d, x):
    # Beyond, float32 leaves nothing of the phase.
    return _applied(d, x, d.pick("Sin", "Cos")) if d.size(x) < 1e3 else None


def local(d, x, op):
    if op == "Exp" or (op == "Reciprocal" and d.chance(0.5)):
        return _applied(d, _shifted(d, x, d.pick(-20, -1.1, 5)), op)
    return _applied(d, _positive(d, x), op)


def power(d, x):
    p = single(d.pick(-2, -1.5, -0.5, 1 / 3, 2.5))
    return d.add(
        f"Pow({p:g})", [_positive(d, x)],
        torch=lambda x: x**p, onnx=lambda g, x: g("Pow", x, p),
        exact=exact.curve(lambda x: x ** mpmath.mpf(p)),
    )  # fmt: skip


def quotient(d, x):
    divisor = _positive(d, x)
    if d.chance(0.5):
        square = d.add(
            "Square", [pointwise.curve(d, x, "Tanh")],
            torch=torch.square, onnx=lambda g, x: g("Mul", x, x), exact=lambda x: x * x,
        )  # fmt: skip
        divisor = pointwise.with_constant(d, square, "Add", np.array(0.25, np.float32))
    return d.add(
        "Div", [x, divisor], torch=torch.div, onnx=lambda g, a, b: g("Div", a, b), exact=operator.truediv
    )


def unit_vectors(d, x):
    p = d.pick(1, 2)

    def exactly(x):
        return x / (x.sum(-1, keepdims=True) if p == 1 else exact.sqrt((x * x).sum(-1, keepdims=True)))

    return d.add(
        f"LpNormalization({p})", [_positive(d, x)],
        torch=partial(F.normalize, p=p, dim=-1), onnx=lambda g, x: g("LpNormalization", x, p=p),
        exact=exactly,
    )  # fmt: skip


LOCAL = (*(partial(local, op=op) for op in ("Exp", "Log", "Sqrt", "Reciprocal")), power)
QUOTIENTS = (quotient, unit_vectors)
