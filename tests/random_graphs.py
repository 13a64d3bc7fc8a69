"""Small random networks and domains, each a function of its seed."""

import random

import torch

from certgsvd.core.graph.activations import CURVES, LOCAL, WAVES
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.domains import project
from certgsvd.frontends import layers
from tests.nets import build


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _activation(builder, x, choose):
    kind = choose.choice([*(kind for kind in CURVES if kind not in LOCAL | WAVES), *["relu"] * 6])
    per_channel = randn(x.shape[1], *[1] * (len(x.shape) - 2))
    parameters = {"leaky_relu": (per_channel,), "clamp": (-0.5, 1.0), "elu": (1.5,)}
    return builder.activation(x, kind, *parameters.get(kind, ()))


def _dense(builder, x, choose):
    axis, outputs = choose.choice([1, 2]), choose.randint(1, 4)
    return builder.dense(x, randn(outputs, x.shape[axis]), randn(outputs), axis)


def _batch_norm(builder, x, choose):
    mean, weight, bias = randn(3, x.shape[1])
    return layers.batch_norm(builder, x, mean, randn(x.shape[1]).exp(), weight, bias, 1e-5)


def _conv(builder, x, choose, outputs=None, stride=None, circular=False):
    """With a stride given, every axis is divided by it, rounding up, so that branches can be added."""
    rank, outputs = len(x.shape) - 2, outputs or choose.randint(1, 3)
    groups = choose.choice([n for n in (1, 2, 3) if x.shape[1] % n == outputs % n == 0])
    taps = [choose.randint(1, 3 if rank < 3 else 2) for _ in range(rank)]
    dilation = [choose.choice([1, 1, 2]) if rank == 1 else 1 for _ in range(rank)]
    margins = []
    for size, count, gap in zip(x.shape[2:], taps, dilation, strict=True):
        span = (count - 1) * gap
        total = span if stride else max(choose.randint(0, span + 1), span + 1 - size)
        before = choose.randint(0, total)
        margins.append((before, total - before))
    if circular:
        x, margins = layers.pad(builder, x, [(0, 0), (0, 0), *margins], "circular"), [(0, 0)] * rank
    weight, stride = randn(outputs, x.shape[1] // groups, *taps), stride or _stride(x, choose)
    return layers.conv(
        builder, x, weight, randn(outputs), stride=stride, dilation=dilation, margins=margins, groups=groups
    )


def _stride(x, choose):
    return [choose.choice([1, 1, 2]) if size % 2 == 0 or size > 3 else 1 for size in x.shape[2:]]


def _conv_transpose(builder, x, choose):
    weight, stride = randn(x.shape[1], 2, 2), [choose.randint(1, 2) if x.shape[2] < 4 else 1]
    return layers.conv_transpose(
        builder, x, weight, None, stride=stride, dilation=[1], margins=[(1, 0)], groups=1
    )


def _windows(builder, x, choose):
    taps, stride, margin = choose.choice([(2, 2, (0, 1)), (3, 2, (1, 1)), (2, 1, (1, 0))])
    return [layers.sliding_windows(builder, size, taps, stride, 1, margin, False) for size in x.shape[2:]]


def _max_pool(builder, x, choose):
    x = _activation(builder, x, choose) if choose.random() < 0.5 else x
    return layers.max_pool(builder, x, _windows(builder, x, choose))


def _average_pool(builder, x, choose):
    return layers.average_pool(builder, x, _windows(builder, x, choose))


def _replicate(builder, x, choose):
    return layers.pad(builder, x, [(0, 0), (0, 0), *[(1, 0)] * (len(x.shape) - 2)], "replicate")


def _scale_entries(builder, x, choose):
    return builder.affine(x, scale=randn(*x.shape), shift=randn(*x.shape))


def _gate(builder, x, choose):
    other = builder.activation(_scale_entries(builder, x, choose), "tanh")
    return builder.multiply(builder.activation(x, "sigmoid"), other)


def _attention(builder, x, choose):
    x = _scale_entries(builder, builder.normalize(x, 0.5, centered=False), choose)
    scores = builder.matmul(x, builder.rearrange(x, lambda positions: positions.mT))
    keep = torch.ones(scores.shape).tril() > 0 if choose.random() < 0.5 else None
    return builder.matmul(builder.softmax(scores, -1, keep=keep), x)


LAYERS = [
    *[_dense, _activation] * 4,
    *[_batch_norm, _conv, _conv_transpose, _max_pool, _average_pool, _replicate, _scale_entries],
    *[_gate, _attention],
    lambda builder, x, choose: builder.length(x, choose.choice([0.0, 0.1])),
    lambda builder, x, choose: builder.rearrange(x, lambda positions: positions.mT),
    lambda builder, x, choose: builder.normalize(x, 0.5, centered=choose.random() < 0.5),
    lambda builder, x, choose: builder.softmax(x, choose.choice([1, 2]), log=choose.random() < 0.5),
]


def _fitted(builder, x, shape, axes):
    for axis in axes:
        if x.shape[axis] != shape[axis]:
            x = builder.dense(x, randn(shape[axis], x.shape[axis]), axis=axis)
    return x


def random_graph(seed):
    """Any of the graph's ops, with sums and concatenations of any earlier tensors."""
    choose = random.Random(seed)
    torch.manual_seed(seed)

    def body(builder, x):
        earlier = [x]
        for depth in range(choose.randint(3, 8)):
            builder.layer, join = f"layer{depth}", choose.random()
            x, other = choose.choice(LAYERS)(builder, x, choose), choose.choice(earlier)
            earlier.append(x)
            if join < 0.25:
                x = builder.add(x, _fitted(builder, other, x.shape, (1, 2)))
            elif join < 0.4:
                x = builder.concat([_fitted(builder, other, x.shape, (2,)), x], 1)
        flat = builder.reshape(x, (1, x.size))
        return builder.dense(flat, randn(3, x.size)) if choose.random() < 0.7 else x

    return build((1, choose.randint(1, 3), choose.randint(2, 4)), body)


def _residual(builder, x, choose, circular):
    stride, unit = _stride(x, choose), [1] * (len(x.shape) - 2)
    if circular:
        stride = [step if size % step == 0 else 1 for step, size in zip(stride, x.shape[2:], strict=True)]
    branch = _activation(builder, _conv(builder, x, choose, None, stride, circular), choose)
    branch = _batch_norm(builder, _conv(builder, branch, choose, x.shape[1], unit, circular), choose)
    skip = x if stride == unit else _conv(builder, x, choose, x.shape[1], stride, circular)
    return builder.add(skip, branch) if choose.random() < 0.7 else builder.concat([skip, branch], 1)


def random_convnet(seed):
    """A network of one to three spatial axes, and the cut up to which it has a frequency form."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    rank, circular, head = choose.choice([1, 1, 2, 2, 3]), choose.random() < 0.25, choose.random() < 0.6
    others = [_activation, _batch_norm]
    others += [] if circular else [_conv, _conv, _max_pool, _average_pool, _replicate, _scale_entries]

    def body(builder, x):
        x = _conv(builder, x, choose, None, [1] * rank, circular)
        for depth in range(choose.randint(2, 4 if rank < 3 else 2)):
            builder.layer = f"layer{depth}"
            if choose.random() < 0.35:
                x = _residual(builder, x, choose, circular)
            else:
                x = choose.choice(others)(builder, x, choose)
        if head:
            builder.layer = "head"
            x = builder.dense(builder.reshape(x, (1, x.size)), randn(4, x.size))
            x = builder.dense(_activation(builder, x, choose), randn(2, 4))
        return x

    space = [choose.randint(2, (8, 4, 3)[rank - 1]) for _ in range(rank)]
    network = build((1, choose.randint(1, 2), *space), body)
    return network, max(node.index for node in network.graph.nodes if node.name != "head")


def random_domain(seed, shape):
    """All inputs, a box or a ball, fitted to the shape."""
    choose = random.Random(seed)
    center, reach = randn(*shape), choose.choice([0.01, 0.2, 1.0])
    domains = [EVERYWHERE, Domain(center - reach, center + reach), Domain(center=center, within=reach)]
    return choose.choice(domains).fitted(shape)


def random_points(domain, shape, count):
    """Points of the domain, many of them next to its edge."""
    noise = randn(count, *shape) * (2 * randn(count, *[1] * len(shape))).exp()
    middle = domain.middle(shape)
    return middle + 0.999999 * (project(domain, middle + noise) - middle)
