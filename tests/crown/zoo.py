"""Small networks that use every op, and points of a region to hold the bounds against."""

import math

import torch

from certgsvd.core.crown.region import Region
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.frontends import layers
from tests.nets import GLOBAL_CURVES, build

PARAMETERS = {"leaky_relu": (-0.3,), "clamp": (-0.2, 0.5), "elu": (1.7,)}


def dense(b, x, width):
    x = b.reshape(x, (1, x.size))
    return b.dense(x, torch.randn(width, x.size) / x.size**0.5, torch.randn(width) / 4)


def conv(b, x, channels, taps=3, stride=1, dilation=1, margin=(1, 1), groups=1):
    rank = len(x.shape) - 2
    weight = torch.randn(channels, x.shape[1] // groups, *[taps] * rank)
    return layers.conv(
        b, x, weight / weight[0].numel() ** 0.5, torch.randn(channels) / 4,
        stride=[stride] * rank, dilation=[dilation] * rank, margins=[margin] * rank, groups=groups,
    )  # fmt: skip


def batch_norm(b, x):
    mean, variance, scale, shift = torch.randn(4, x.shape[1])
    return layers.batch_norm(b, x, mean / 4, variance.abs() + 0.5, scale, shift / 4, 1e-5)


def relu(b, x):
    return b.activation(x, "relu")


def curved(kind):
    def body(b, x):
        for width in (8, 8):
            x = b.activation(dense(b, x, width), kind, *PARAMETERS.get(kind, ()))
        return dense(b, x, 3)

    return (4,), body


def residual(b, x):
    x = relu(b, batch_norm(b, conv(b, layers.normalize_input(b, [0.1, 0.2], [0.5, 2.0]), 3)))
    branch = batch_norm(b, conv(b, relu(b, conv(b, x, 4, stride=2)), 4))
    x = relu(b, b.add(branch, conv(b, x, 4, taps=1, stride=2, margin=(0, 0))))
    return dense(b, relu(b, b.add(conv(b, x, 4, groups=2), x)), 3)


def odd_convolutions(b, x):
    x = b.activation(conv(b, x, 2, taps=2, dilation=2, margin=(3, 0)), "tanh")
    x = b.affine(conv(b, x, 2, margin=(0, 2)), scale=torch.randn(x.shape))
    return dense(b, relu(b, conv(b, conv(b, x, 4, taps=2, stride=3, groups=2), 2)), 3)


def pooled(b, x):
    x = relu(b, conv(b, relu(b, conv(b, x, 2)), 2))
    x = layers.max_pool(b, x, [layers.sliding_windows(b, 6, 3, 2, 1, (1, 1), False)] * 2)
    x = layers.max_pool(b, conv(b, x, 2), [layers.sliding_windows(b, 3, 2, 1, 1, (0, 0), False)] * 2)
    return dense(b, layers.average_pool(b, x, [layers.adaptive_windows(2, 1)] * 2), 3)


def rearranged(b, x):
    margins = [(0, 0), (0, 0), (1, 1), (1, 1)]
    wrapped = relu(b, conv(b, layers.pad(b, x, margins, "circular"), 2, margin=(0, 0)))
    mirrored = conv(b, layers.pad(b, wrapped, margins, "reflect"), 1, margin=(0, 0))
    x = relu(b, b.concat([mirrored, wrapped, x], 1))
    x = layers.conv_transpose(
        b,
        x,
        torch.randn(4, 1, 2, 2) / 2,
        None,
        stride=[2, 2],
        dilation=[1, 1],
        margins=[(1, 0)] * 2,
        groups=1,
    )
    return dense(b, b.activation(relu(b, b.add(x, x)), "sigmoid"), 3)


def normalized(centered, log):
    def body(b, x):
        x = layers.layer_norm(b, dense(b, x, 6), 1, torch.randn(6), torch.randn(6), 1e-2, centered)
        return dense(b, b.softmax(dense(b, relu(b, x), 4), 1, log), 3)

    return (4,), body


def part(b, x, *index):
    return b.rearrange(x, lambda positions: positions[index])


def tokenwise(b, x, width):
    return b.dense(x, torch.randn(width, x.shape[-1]) / x.shape[-1] ** 0.5, torch.randn(width) / 4)


def attention(b, x, heads, keep):
    length, width = x.shape[-2:]
    q, k, v = (
        b.rearrange(tokenwise(b, x, width), lambda at: at.view(length, heads, -1).transpose(0, 1))
        for _ in range(3)
    )
    scores = b.affine(b.matmul(q, b.rearrange(k, lambda at: at.mT)), scale=(heads / width) ** 0.5)
    mixed = b.matmul(b.softmax(scores, -1, keep=keep), v)
    return tokenwise(b, b.rearrange(mixed, lambda at: at.transpose(0, 1).reshape(x.shape)), width)


def transformer(length, width, blocks, causal=False, norm_first=True):
    keep = torch.ones(length, length).tril() > 0 if causal else None

    def body(b, x):
        x = b.affine(tokenwise(b, x, width), shift=torch.randn(length, width) / 2)
        for branch in blocks * [
            lambda x: attention(b, x, 2, keep),
            lambda x: tokenwise(b, relu(b, tokenwise(b, x, 2 * width)), width),
        ]:
            x = b.add(x, branch(b.normalize(x, 1e-5, True) if norm_first else x))
            x = x if norm_first else b.normalize(x, 1e-5, True)
        return dense(b, x, 3)

    return (1, length, 4), body


def lstm(length, width):
    def body(b, x):
        weight, recurrent = torch.randn(4 * width, 4) / 2, torch.randn(4 * width, width) / width**0.5
        hidden = cell = None
        for step in range(length):
            gates = b.dense(part(b, x, step), weight)
            gates = b.add(gates, b.dense(hidden, recurrent)) if step else gates
            enter, stay, new, leave = (
                b.activation(part(b, gates, slice(i * width, (i + 1) * width)), kind)
                for i, kind in enumerate(("sigmoid", "sigmoid", "tanh", "sigmoid"))
            )
            cell = b.add(b.multiply(stay, cell), b.multiply(enter, new)) if step else b.multiply(enter, new)
            hidden = b.multiply(leave, b.activation(cell, "tanh"))
        return dense(b, hidden, 3)

    return (length, 4), body


def shared_factors(b, x):
    x = tokenwise(b, b.multiply(x, x), 3)
    x = b.multiply(b.softmax(b.activation(b.matmul(x, x), "clamp", -9, 9), 0), b.length(x, 1e-3))
    return dense(b, b.multiply(x, part(b, x, 0, 0)), 3)


def excited(b, x):
    x = relu(b, conv(b, x, 2))
    gate = b.activation(conv(b, layers.average_pool(b, x, [layers.adaptive_windows(6, 1)] * 2), 2), "sigmoid")
    return dense(b, relu(b, conv(b, b.multiply(x, gate), 2)), 3)


ZOO = {
    **{kind: curved(kind) for kind in GLOBAL_CURVES},
    "residual": ((2, 16, 16), residual),
    "odd 1d": ((1, 2, 40), odd_convolutions),
    "odd 2d": ((1, 1, 15, 14), odd_convolutions),
    "3d": ((1, 1, 7, 6, 7), lambda b, x: dense(b, relu(b, conv(b, relu(b, conv(b, x, 2, 2)), 1, 2)), 3)),
    "pooled": ((1, 1, 6, 6), pooled),
    "rearranged": ((1, 1, 4, 4), rearranged),
    "layer norm": normalized(True, False),
    "rms norm": normalized(False, True),
    "transformer": transformer(3, 4, 1, causal=True),
    "lstm": lstm(2, 3),
    "shared factors": ((3, 3), shared_factors),
    "excited": ((1, 1, 6, 6), excited),
}


def graph_of(name):
    return build(*ZOO[name]).graph


def region_of(graph, radii, norm, domain=None):
    centers = torch.rand(len(radii), *graph.input.shape, dtype=torch.float64)
    radii = torch.tensor(radii, dtype=torch.float64)
    if domain is None:
        return Region(centers, radii, norm)
    return Region(centers, radii, norm, domain.fitted(graph.input.shape))


def moved_by(region, steps):
    """The points (n, B, *shape) that these steps reach when they are cut to the region."""
    flat, radii = steps.flatten(2), region.radii[:, None] * (1 - 1e-12)
    if region.norm == math.inf:
        flat = flat.clamp(-radii, radii)
    else:
        flat = flat * (radii / flat.norm(dim=2, keepdim=True).clamp(min=1e-300)).clamp(max=1)
    points = region.centers + flat.view_as(steps)
    return points if region.domain.low is None else points.clamp(region.domain.low, region.domain.high)


def attack(graph, region, specs, steps=8):
    """For each margin, the points (m, B, *shape) and the values (B, m) that a descent ends on."""
    points = region.centers.expand(specs.shape[1], *region.centers.shape)
    for step in range(steps + 1):
        points = points.detach().requires_grad_()
        outputs = evaluate(graph, points.flatten(0, 1)).unflatten(0, points.shape[:2])
        values = (outputs.transpose(0, 1) * specs).sum(2)
        if step < steps:
            slope = torch.autograd.grad(values.sum(), points)[0].flatten(2)
            slope = slope.sign() if region.norm == math.inf else torch.nn.functional.normalize(slope, dim=2)
            stride = (slope * region.radii[:, None] * 0.75**step).view_as(points)
            points = moved_by(region, points - region.centers - stride)
    return points.detach(), values.detach()


def specs_of(graph, samples):
    """Each output, and its negative."""
    identity = torch.eye(graph.output.size, dtype=torch.float64)
    return torch.cat([identity, -identity]).expand(samples, -1, -1)
