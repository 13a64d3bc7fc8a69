"""Layers that exporters spell out in several ops, which an import has to recognise, and rarer ops."""

from fractions import Fraction

import mpmath
import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto

from tests.campaign import exact
from tests.campaign.draft import single

SIXTH = single(1 / 6)
# torch's SELU has these in float64.
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_erf = exact.curve(mpmath.erf, 45)

# Each gate in torch, in ONNX and exactly.
GATES = {
    "sigmoid": (torch.sigmoid, lambda g, u: g("Sigmoid", u), exact.sigmoid),
    "erf": (lambda u: u.erf() + 1, lambda g, u: g("Add", g("Erf", u), 1), lambda u: _erf(u) + 1),
    "mish": (
        lambda u: F.softplus(u).tanh(),
        lambda g, u: g("Tanh", g("Softplus", u)),
        lambda u: exact.tanh(exact.softplus(u)),
    ),
    "relu6": (
        lambda u: F.relu6(u + 3),
        lambda g, u: g("Clip", g("Add", u, 3), 0, 6),
        lambda u: exact.clamp(u + 3, 0, 6),
    ),
    "hard": (
        lambda u: (u * SIXTH + 0.5).clamp(0, 1),
        lambda g, u: g("HardSigmoid", u, alpha=SIXTH),
        lambda u: exact.clamp(u * Fraction(SIXTH) + Fraction(1, 2), 0, 1),
    ),
}


def gated(d, x):
    name, inner, outer = d.pick(*GATES), single(d.pick(1, 0.7071, 1.702, -2, 1e-6, 1e4)), d.pick(0.5, -3.0)
    in_torch, write, exactly = GATES[name]
    return d.add(
        f"Gated({name}, {inner:g}, {outer})", [x],
        torch=lambda x: x * outer * in_torch(x * inner),
        onnx=lambda g, x: g("Mul", g("Mul", x, outer), write(g, g("Mul", x, inner))),
        exact=lambda x: x * Fraction(outer) * exactly(x * Fraction(inner)),
    )  # fmt: skip


def sharp_softplus(d, x):
    beta = single(d.pick(0.3, 5, -2))
    return d.add(
        f"Softplus({beta:g})", [x],
        torch=lambda x: F.softplus(x, beta),
        onnx=lambda g, x: g("Div", g("Softplus", g("Mul", x, beta)), beta),
        exact=lambda x: exact.softplus(x * Fraction(beta)) / Fraction(beta),
    )  # fmt: skip


def _times(g, x, number):
    """x times a float64, as the sum of its products with three float32s."""
    parts = []
    for _ in range(3):
        parts.append(single(number - sum(parts)))
    return g("Sum", *(g("Mul", x, part) for part in parts))


def selu(d, x):
    def write(g, x):
        below = g("Elu", g("Neg", g("Relu", g("Neg", x))))
        return _times(g, g("Add", g("Relu", x), _times(g, below, SELU_ALPHA)), SELU_SCALE)

    return d.add(
        "SpelledSelu", [x],
        torch=F.selu, onnx=write, exact=lambda x: exact.elu(x, Fraction(SELU_ALPHA)) * Fraction(SELU_SCALE),
    )  # fmt: skip


def hard_sigmoid(d, x):
    return d.add(
        "SpelledHardsigmoid", [x],
        torch=F.hardsigmoid,
        onnx=lambda g, x: g("Div", g("Clip", g("Add", x, 3), 0, 6), 6),
        exact=lambda x: exact.clamp(x + 3, 0, 6) * Fraction(1, 6),
    )  # fmt: skip


def _mean_square(g, x, axis, by_power):
    return g.with_axes("ReduceMean", g("Pow", x, 2) if by_power else g("Mul", x, x), [axis], 18)


def norm(d, x):
    axis, eps = d.between(1, len(d.shape(x))), single(d.pick(1e-5, 1e-12, 0.5))
    centered, by_power, by_reciprocal = (d.chance(0.5) for _ in range(3))
    function = F.layer_norm if centered else F.rms_norm

    def write(g, x):
        x = g("Sub", x, g.with_axes("ReduceMean", x, [axis], 18)) if centered else x
        root = g("Sqrt", g("Add", _mean_square(g, x, axis, by_power), eps))
        return g("Mul", x, g("Reciprocal", root)) if by_reciprocal else g("Div", x, root)

    def built_in(x):
        return function(x.movedim(axis, -1), x.shape[axis : axis + 1], eps=eps).movedim(-1, axis)

    def by_rsqrt(x):
        x = x - x.mean(axis, keepdim=True) if centered else x
        return x * (x.square().mean(axis, keepdim=True) + eps).rsqrt()

    def by_var(x):
        return (x - x.mean(axis, keepdim=True)) / (x.var(axis, correction=0, keepdim=True) + eps).sqrt()

    def by_var_mean(x):
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) * (variance + eps).sqrt().reciprocal()

    spellings = (built_in, by_rsqrt, by_var, by_var_mean)[: 4 if centered else 2]
    return d.add(
        f"SpelledNormalization({axis}, {centered}, {eps:g})", [x],
        torch={spelling.__name__: spelling for spelling in spellings},
        onnx=write,
        exact=lambda x: exact.normalized(x, axis, eps, centered),
    )  # fmt: skip


def length(d, x):
    axis, by_power = d.between(1, len(d.shape(x))), d.chance(0.5)
    scale, eps = single(d.pick(1, 3, 1e-12, 1e12)), single(d.pick(0, 1e-6, 2))
    return d.add(
        f"SpelledL2({axis}, {scale:g}, {eps:g})", [x],
        torch=lambda x: (x.square().mean(axis, keepdim=True) * scale + eps).sqrt(),
        onnx=lambda g, x: g("Sqrt", g("Add", g("Mul", _mean_square(g, x, axis, by_power), scale), eps)),
        exact=lambda x: exact.sqrt(exact.mean(x * x, axis) * Fraction(scale) + Fraction(eps)),
    )  # fmt: skip


def masked(d, x):
    keep = d.rng.random(d.shape(x)[-1:]) < 0.7
    # With nothing kept the model would be a constant, which torch works out and rounds.
    keep[d.rng.integers(len(keep))] = True
    return d.add(
        f"Where({keep})", [x], d.offset((), d.size(x)),
        torch={
            "where": lambda x, fill: torch.where(torch.tensor(keep.tolist()), x, fill),
            "masked_fill": lambda x, fill: x.masked_fill(torch.tensor((~keep).tolist()), fill),
        },
        onnx=lambda g, x, fill: g("Where", keep, x, fill),
        exact=lambda x, fill: np.where(keep, x, fill),
    )  # fmt: skip


def expanded(d, x):
    target = [2, *d.shape(x)]

    def write(g, x):
        return g(
            "Expand", g.with_axes("Unsqueeze", g("Cast", x, to=TensorProto.FLOAT), [1], 13), [1, *target]
        )

    return d.add(
        "Expand", [x],
        torch=lambda x: x.unsqueeze(1).expand(-1, *target), onnx=write, exact=lambda x: np.stack([x, x], 1),
    )  # fmt: skip


ACTIVATIONS = (gated, gated, gated, sharp_softplus, selu, hard_sigmoid)
LAYERS = (norm, norm, length, masked, expanded)
