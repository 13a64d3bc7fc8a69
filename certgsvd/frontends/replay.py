"""Replays an imported graph against the original model. This is a test, not a proof."""

from typing import Any

import torch
from torch import Tensor

from certgsvd.errors import InputError
from certgsvd.graph import custom, linear
from certgsvd.graph.evaluate import VALUE_RULES
from certgsvd.graph.graph import Graph, Node, rule_for, walk_to_output
from certgsvd.graph.network import Network
from certgsvd.graph.ops import Custom

INPUT_SCALES = (1.0, 0.1, 8.0)
NOISE_MULTIPLE = 64
# A saturated curve hides weak noise and passes strong noise of one sign only.
NOISE_STRENGTHS = (1, NOISE_MULTIPLE, -NOISE_MULTIPLE)


def replay(network: Network, precision: torch.dtype = torch.float32) -> None:
    """Refuse the network unless its graph and its original agree to within the original's rounding.

    The inputs go to the original as one batch, which exposes a model that mixes its samples.
    """
    generator = torch.Generator().manual_seed(0)
    shape = network.input_shape
    inputs = [scale * torch.randn(shape, generator=generator) for scale in INPUT_SCALES]
    x = torch.stack([*inputs, torch.rand(shape, generator=generator)]).to(precision).double()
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
    if not usable.any():
        raise InputError(
            f"{network.name}: the model returns NaN or infinity on ordinary inputs; check its weights"
        )
    limits = torch.finfo(precision)
    x, expected, actual = x[usable], expected[usable], actual[usable]
    allowed = NOISE_MULTIPLE * (limits.eps * actual.abs().amax(1) + limits.tiny)
    difference = (expected - actual).abs().amax(1)
    rounding = allowed
    for strength in NOISE_STRENGTHS:
        # Estimating how the layers amplify rounding costs more passes, and most models need none of them.
        if (difference <= allowed).all():
            break
        with torch.no_grad():
            noise = _with_rounding_noise(network.graph, x, precision, strength) - actual
        allowed = allowed.maximum(rounding + NOISE_MULTIPLE / abs(strength) * noise.abs().amax(1))
    if not ((difference <= allowed) & allowed.isfinite()).all():
        raise InputError(
            f"{network.name}: the imported graph differs from the original model by "
            f"{float(difference.max()):.3g}, more than rounding explains. A model that is random, "
            "keeps state or mixes the samples of a batch cannot be certified; otherwise please report this"
        )


def _with_rounding_noise(graph: Graph, x: Tensor, precision: torch.dtype, strength: int) -> Tensor:
    """The outputs when every node errs about `strength` times as much as a runtime of that precision."""
    limits, generator = torch.finfo(precision), torch.Generator().manual_seed(1)

    def noisy(node: Node[Any], *inputs: Tensor) -> Tensor:
        value = rule_for(node, VALUE_RULES)(node, *inputs)
        if node.is_linear:
            size = linear.apply(linear.absolute(node), *(tensor.abs() for tensor in inputs))
        elif isinstance(node.op, Custom):
            stated = node.op.float32_error * custom.error_scale(node, inputs[0], value) / NOISE_MULTIPLE
            size = stated.view(-1, *[1] * len(node.shape)) / torch.finfo(torch.float32).eps
        else:
            # Runtimes approximate curves to an absolute error, not a relative one.
            size = value.abs() + (getattr(node.op, "kind", "") not in ("relu", "leaky_relu", "clamp"))
        jitter = torch.randn(value.shape, generator=generator, dtype=torch.float32)
        return value + strength * jitter * (limits.eps * size + limits.tiny)

    return walk_to_output(graph, dict.fromkeys(VALUE_RULES, noisy), x).reshape(len(x), -1)
