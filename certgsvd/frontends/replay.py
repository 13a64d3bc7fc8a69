"""Replays an imported graph against the original model. This is a test, not a proof."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph import custom, linear, poles
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.execution import LIMIT
from certgsvd.core.graph.graph import Graph, Node, rule_for, walk, walk_to_output
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Activation, Custom, Normalize, Shape

INPUT_SCALES = (1.0, 0.1, 8.0)
# These show what begins only far from the origin, such as a clamp that the export lost.
FAR_SCALES = (1e3, 1e6)
NOISE_MULTIPLE = 64
# Strengths and seeds. A saturated curve hides weak noise and passes strong noise of one sign only, and one
# draw may all but cancel.
NOISES = ((1, 1), (NOISE_MULTIPLE, 1), (-NOISE_MULTIPLE, 1), (1, 2), (1, 3))
EXACT_CURVES, BOUNDED_CURVES = ("relu", "leaky_relu", "clamp"), ("tanh", "sigmoid")
# For a model that is defined only in places: how many inputs are drawn, and how many of them are kept.
DRAWS, KEPT = 96, 4


def replay(network: Network, precision: torch.dtype = torch.float32) -> None:
    """Refuse the network unless its graph and its original agree to within the original's rounding.

    The inputs go to the original as one batch, which exposes a model that mixes its samples.
    """
    x, far = replay_inputs(network.input_shape, precision)
    if any(map(poles.is_local, network.graph.nodes)):
        x, far = _clear_of_poles(network, x, far, precision)
    with torch.no_grad():
        expected = network.original(x).double()
        actual = network(x)
    if expected.shape != actual.shape:
        raise InputError(
            f"{network.name}: the imported graph has {actual.shape[1]} outputs, but the original model has "
            f"{expected.numel() / len(x):g} for each sample. If that depends on the batch, export the model "
            "for one sample; otherwise please report this"
        )
    # A sample on which the original overflows says nothing about the import.
    usable = expected.isfinite().all(1)
    if not usable[~far].any():
        raise InputError(
            f"{network.name}: the model returns NaN or infinity on ordinary inputs; check its weights"
        )
    x, far, actual, difference = (t[usable] for t in (x, far, actual, (expected - actual).abs().amax(1)))
    wrong = ~_rounding_explains(network.graph, x, actual, difference, precision)
    if (wrong & far).any():
        wrong &= ~(far & _may_overflow(network.graph, x))
    if wrong.any():
        raise InputError(
            f"{network.name}: the imported graph differs from the original model by "
            f"{float(difference[wrong].max()):.3g}{' on large inputs' * bool(far[wrong].all())}, more than "
            "rounding explains. A model that is random, keeps state, mixes the samples of a batch or acts "
            "otherwise while it is exported cannot be certified; otherwise please report this"
        )


def replay_inputs(shape: Shape, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """A batch, and which of its samples are far. A 16-bit runtime would overflow on those."""
    generator = torch.Generator().manual_seed(0)
    near = [scale * torch.randn(shape, generator=generator) for scale in INPUT_SCALES]
    near.append(torch.rand(shape, generator=generator))
    far = [scale * torch.randn(shape, generator=generator) for scale in FAR_SCALES if precision.itemsize > 2]
    return torch.stack(near + far).to(precision).double(), torch.arange(len(near + far)) >= len(near)


@torch.no_grad()
def _clear_of_poles(
    network: Network, x: Tensor, far: Tensor, precision: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Those of the inputs, or of further ones, at which no op with a pole gives a NaN or a huge value."""
    graph, generator = network.graph, torch.Generator().manual_seed(1)

    def clear(points: Tensor) -> Tensor:
        fine = ~_may_overflow(graph, points, poles.is_local)
        for noise in NOISES if fine.any() else ():
            fine &= _with_rounding_noise(graph, points, precision, *noise).isfinite().all(1)
        return fine

    kept = clear(x)
    x, far = x[kept], far[kept]
    for draw in range(DRAWS):
        if (~far).sum() >= KEPT:
            break
        # All positive, all negative, and of either sign, at sizes from 0.01 to 1,000.
        sizes = 10.0 ** (draw % 6 - 2) * (1 + 8 * torch.rand(network.input_shape, generator=generator))
        signs = torch.randn(network.input_shape, generator=generator).sign()
        points = torch.stack([sizes, -sizes, signs * sizes]).to(precision).double()
        x = torch.cat([x, points[clear(points)]])
        far = torch.cat([far, far.new_zeros(len(x) - len(far))])
    if far.all():
        raise InputError(
            f"{network.name}: on every input that was tried, a logarithm, root, quotient or exponential "
            "gives NaN or overflows, so the import cannot be tested; clamp its argument in the model"
        )
    return x, far


@torch.no_grad()
def _rounding_explains(
    graph: Graph, x: Tensor, y: Tensor, difference: Tensor, precision: torch.dtype
) -> Tensor:
    limits = torch.finfo(precision)
    allowed = rounding = NOISE_MULTIPLE * (limits.eps * y.abs().amax(1) + limits.tiny)
    for strength, seed in NOISES:
        # Estimating how the layers amplify rounding costs more passes, and most models need none of them.
        if (difference <= allowed).all():
            break
        noise = _with_rounding_noise(graph, x, precision, strength, seed) - y
        allowed = allowed.maximum(rounding + NOISE_MULTIPLE / abs(strength) * noise.abs().amax(1))
    return (difference <= allowed) & allowed.isfinite()


@torch.no_grad()
def _may_overflow(graph: Graph, x: Tensor, among: Callable[[Node[Any]], bool] = lambda node: True) -> Tensor:
    """For each sample, whether some value is so large that a runtime's square of it need not be finite."""
    values = (y for node, y in walk(graph, VALUE_RULES, x) if among(node))
    within = [(y.reshape(len(x), -1).abs() <= LIMIT).all(1) for y in values]
    return ~torch.stack(within).all(0)


def _with_rounding_noise(graph: Graph, x: Tensor, precision: torch.dtype, strength: int, seed: int) -> Tensor:
    """The outputs when every node errs about `strength` times as much as a runtime of that precision."""
    limits, generator = torch.finfo(precision), torch.Generator().manual_seed(seed)

    def noisy(node: Node[Any], *inputs: Tensor) -> Tensor:
        value = rule_for(node, VALUE_RULES)(node, *inputs)
        if node.is_linear:
            size = linear.apply(linear.absolute(node), *(tensor.abs() for tensor in inputs))
        elif isinstance(node.op, Custom):
            stated = node.op.float32_error * custom.error_scale(node, inputs[0], value) / NOISE_MULTIPLE
            size = stated.view(-1, *[1] * len(node.shape)) / torch.finfo(torch.float32).eps
        elif isinstance(node.op, Normalize) and node.op.centered:
            # The mean is rounded at the size of the entries, however small their spread is.
            spread = (inputs[0].var(-1, correction=0, keepdim=True) + node.op.eps).sqrt()
            size = (
                value.abs() + 1 + (inputs[0].mean(-1, keepdim=True).abs() / spread).clamp(max=1 / limits.eps)
            )
        elif poles.is_local(node):
            size = value.abs() + (node.op.kind == "log")
        elif isinstance(node.op, Activation) and node.op.kind not in EXACT_CURVES:
            # Runtimes approximate curves to an absolute error, which a gate multiplies by its input.
            size = value.abs() + 1 + inputs[0].abs() * (node.op.kind not in BOUNDED_CURVES)
        else:
            size = value.abs() + (not isinstance(node.op, Activation))
        jitter = torch.randn(value.shape, generator=generator, dtype=torch.float32)
        return value + strength * jitter * (limits.eps * size + limits.tiny)

    return walk_to_output(graph, dict.fromkeys(VALUE_RULES, noisy), x).reshape(len(x), -1)
