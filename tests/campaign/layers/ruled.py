"""Layers of a user's own, with a true and attained rule. ONNX gets the same function in its own ops."""

import torch

import certgsvd
from tests.campaign import exact
from tests.campaign.draft import single

# The default float32_error covers a sum of this many terms.
MOST_TERMS = 16

# Each curve has slopes up to 1, in torch, in ONNX and exactly.
CURVES = {
    "tanh": (torch.tanh, lambda g, u: g("Tanh", u), exact.tanh),
    "zigzag": (
        lambda u: (u.abs() - 1).abs(),
        lambda g, u: g("Abs", g("Sub", g("Abs", u), 1)),
        lambda u: abs(abs(u) - 1),
    ),
}


class Bent(torch.nn.Module):
    def __init__(self, curve, gain):
        super().__init__()
        self.curve, self.gain = curve, gain

    def forward(self, x):
        return CURVES[self.curve][0](x * self.gain)


class Mixer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", torch.tensor(weight))

    def forward(self, x):
        return (x @ self.weight.to(x.dtype)).relu()


def _mixer_constant(layer):
    return max(float(torch.linalg.matrix_norm(layer.weight, 2)) * (1 + 1e-12), 1e-100)


certgsvd.register_rule(Bent, lipschitz=lambda layer: abs(layer.gain), float32_error=2.0**-21)
certgsvd.register_rule(Mixer, lipschitz=_mixer_constant)


def bent(d, x):
    name, gain = d.pick(*CURVES), single(d.pick(1, -1) * d.gain(x))
    _, write, exactly = CURVES[name]
    return d.add(
        f"RuledBent({name}, {gain:g})", [x],
        torch=Bent(name, gain),
        onnx=lambda g, x: write(g, g("Mul", x, gain)),
        exact=lambda x: exactly(x * exact.fractions(gain)),
    )  # fmt: skip


def mixer(d, x):
    if d.shape(x)[-1] > MOST_TERMS:
        return None
    weight = d.weight((d.shape(x)[-1], d.between(1, 3)), d.gain(x))
    return d.add(
        f"RuledMixer({weight.shape})", [x],
        torch=Mixer(weight),
        onnx=lambda g, x: g("Relu", g("MatMul", x, weight)),
        exact=lambda x: exact.relu(exact.matmul(x, exact.fractions(weight))),
    )  # fmt: skip
