"""A graph as a float32 torch module, made only of layers that auto_LiRPA bounds correctly."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.graph import Graph, Node

WAY_OUT = "use the default engine"
# A linear op that auto_LiRPA lacks is written out as a matrix of at most this many entries.
MAX_MATRIX_ENTRIES = 2**25


class Layer(nn.Module):
    """`function(*inputs, *weights, *fixed)`. `keeps_patches`: auto_LiRPA's sparse rows can cross it.

    auto_LiRPA wants a layer's weights as parameters, and any other constant as a buffer.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        *weights: Tensor,
        fixed: Iterable[Tensor] = (),
        keeps_patches: bool = False,
    ) -> None:
        super().__init__()
        self.function, self.keeps_patches = function, keeps_patches
        self.weights = nn.ParameterList(nn.Parameter(_rounded(weight), False) for weight in weights)
        for place, constant in enumerate(fixed):
            self.register_buffer(f"fixed{place}", _rounded(constant))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights, *self.buffers())


class Rebuilt(nn.Module):
    """Maps (batch, *sample_shape) to (batch, outputs), on the CPU until it is moved."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.nodes = graph.to(torch.device("cpu")).nodes
        self.layers = nn.ModuleList(_layer_of(node) for node in self.nodes[1:])
        # Handing over samples already reshaped lets auto_LiRPA take its shortcut for the first layer.
        first = graph.nodes[graph.consumers[0][0]] if len(graph.consumers[0]) == 1 else graph.input
        self.start = first.index if isinstance(first.op, ops.Reshape) else 0
        self.sample_shape = _layout(self.nodes[self.start].shape)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        values = {self.start: x}
        for node in self.nodes[self.start + 1 :]:
            values[node.index] = self.layers[node.index - 1](*(values[source] for source in node.inputs))
        last = self.nodes[-1]
        return _reshaped(values[last.index], _layout(last.shape), (last.size,))

    @property
    def takes_patches(self) -> bool:
        """Whether sparse rows can get back to the input from wherever auto_LiRPA would start them."""
        reached = {self.start}
        for node in self.nodes[self.start + 1 :]:
            if self.layers[node.index - 1].keeps_patches and reached.issuperset(node.inputs):
                reached.add(node.index)
        last = max((node.index for node in self.nodes if not node.is_linear), default=0)
        sources = [node for node in self.nodes[:last] if isinstance(node.op, ops.Conv | ops.Affine | ops.Add)]
        return all(node.index in reached for node in sources if _is_image(node))


def _rounded(constant: Tensor) -> Tensor:
    return constant.to(torch.float32, copy=True).contiguous()


def _layout(shape: ops.Shape) -> ops.Shape:
    """auto_LiRPA's batch axis takes the place of the source model's."""
    return shape[1:] if len(shape) > 1 and shape[0] == 1 else shape or (1,)


def _axis(node: Node[Any]) -> int:
    return node.op.axis + 1 + len(_layout(node.shape)) - len(node.shape)


def _is_image(node: Node[Any]) -> bool:
    return len(node.shape) == 4 and node.shape[0] == 1


def _reshaped(x: Tensor, old: ops.Shape, new: ops.Shape) -> Tensor:
    return x if old == new else x.reshape(-1, *new)


def _refuse(node: Node[Any], what: str) -> NoReturn:
    raise UnsupportedModel(node.name, f"auto_LiRPA cannot bound {what}; {WAY_OUT}")


def _layer_of(node: Node[Any]) -> Layer:
    if type(node.op) not in LAYERS:
        _refuse(node, type(node.op).__name__)
    return LAYERS[type(node.op)](node)


def _bias(op: ops.Dense | ops.Conv) -> Tensor:
    return op.weight.new_zeros(len(op.weight)) if op.bias is None else op.bias


def _matrix(node: Node[Any]) -> Layer:
    (source,) = node.input_shapes
    size = math.prod(source)
    if size * max(size, node.size) > MAX_MATRIX_ENTRIES:
        _refuse(node, f"this form of {type(node.op).__name__} on so large a tensor")
    basis = torch.eye(size, dtype=torch.float64).view(size, *source)

    def apply(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        flat = F.linear(_reshaped(x, _layout(source), (size,)), weight, bias)
        return _reshaped(flat, (node.size,), _layout(node.shape))

    at_zero = linear.apply(node, torch.zeros_like(basis[:1]))
    return Layer(apply, linear.forward(node, basis).reshape(size, -1).T, at_zero.flatten())


def _dense(node: Node[ops.Dense]) -> Layer:
    op, (source,) = node.op, node.input_shapes
    if _layout(source) == op.weight.shape[1:] and _layout(node.shape) == op.weight.shape[:1]:
        return Layer(F.linear, op.weight, _bias(op))
    return _along_axis(node) if math.prod(source[: op.axis]) > 1 else _matrix(node)


def _along_axis(node: Node[ops.Dense]) -> Layer:
    """A Dense with other axes around its own, as in an average pool, is a 1 × 1 convolution."""
    op, (source,) = node.op, node.input_shapes
    blocks = (math.prod(source[: op.axis]), source[op.axis], math.prod(source[op.axis + 1 :]))

    def apply(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = F.conv2d(x.reshape(-1, *blocks).transpose(1, 2), weight, bias)
        return y.transpose(1, 2).reshape(-1, *_layout(node.shape))

    return Layer(apply, op.weight[..., None, None], _bias(op))


def _conv(node: Node[ops.Conv]) -> Layer:
    op = node.op
    if op.circular or not _is_image(node) or len(set(op.dilation)) > 1 or min(op.padding) < 0:
        return _matrix(node)
    axes = zip(node.input_shapes[0][2:], op.padding, op.weight.shape[2:], op.dilation, op.stride, strict=True)
    symmetric = tuple(
        (size + 2 * pad - (taps - 1) * gap - 1) // step + 1 for size, pad, taps, gap, step in axes
    )
    if symmetric != node.shape[2:]:
        return _matrix(node)
    square = all(len(set(pair)) == 1 for pair in (op.stride, op.padding, op.weight.shape[2:]))
    return Layer(
        lambda x, weight, bias: F.conv2d(x, weight, bias, op.stride, op.padding, op.dilation, op.groups),
        op.weight,
        _bias(op),
        keeps_patches=square and op.groups == op.dilation[0] == 1,
    )


def _affine(node: Node[ops.Affine]) -> Layer:
    gain = linear.gain(node.op)
    gain, shift = torch.broadcast_tensors(gain, node.op.shift - node.op.center * gain)
    if _is_image(node) and gain.shape[2:] == (1, 1):
        gain, shift = (constant.flatten().expand(node.shape[1]) for constant in (gain, shift))
        # The variance and eps add up to 1.
        return Layer(
            lambda x, gain, shift, mean, variance: F.batch_norm(x, mean, variance, gain, shift, eps=0.5),
            gain,
            shift,
            fixed=(torch.zeros_like(gain), torch.full_like(gain, 0.5)),
            keeps_patches=True,
        )
    constants = (constant.expand(node.shape).reshape(1, *_layout(node.shape)) for constant in (gain, shift))
    return Layer(lambda x, gain, shift: x * gain + shift, fixed=constants)


def _reshape(node: Node[ops.Reshape]) -> Layer:
    old, new = _layout(node.input_shapes[0]), _layout(node.shape)
    return Layer(lambda x: _reshaped(x, old, new), keeps_patches=old == new)


def _concat(node: Node[ops.Concat]) -> Layer:
    if node.op.axis == 0 and len(node.shape) > 1:
        _refuse(node, "a concatenation along the batch axis")
    return Layer(lambda *parts: torch.cat(parts, _axis(node)))


def _activation(node: Node[ops.Activation]) -> Layer:
    kind = node.op.kind
    if kind == "leaky_relu":
        slope, *others = node.op.parameters[0].unique().tolist()
        if others or not 0 <= slope <= 1:
            _refuse(node, "a leaky ReLU unless it has one slope, between 0 and 1")
        return Layer(lambda x: F.leaky_relu(x, slope))
    if kind not in ACTIVATIONS:
        _refuse(node, f"the activation {kind}")
    return Layer(ACTIVATIONS[kind], keeps_patches=kind == "relu")


def _max_pool(node: Node[ops.MaxPool]) -> Layer:
    space, side = node.input_shapes[0][2:], math.isqrt(node.op.windows.shape[1])
    if _is_image(node) and side <= min(space) and node.shape[2:] == tuple(size // side for size in space):
        tiles = torch.arange(math.prod(space)).view(space).unfold(0, side, side).unfold(1, side, side)
        if torch.equal(tiles.reshape(-1, side * side), node.op.windows):
            return Layer(lambda x: F.max_pool2d(x, side), keeps_patches=True)
    _refuse(node, "a max-pool unless its windows are squares, without overlap or padding")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

LAYERS: dict[type, Callable[[Node[Any]], Layer]] = {
    ops.Dense: _dense,
    ops.Conv: _conv,
    ops.ConvTranspose: _matrix,
    ops.Affine: _affine,
    ops.Gather: _matrix,
    ops.Reshape: _reshape,
    ops.Add: lambda node: Layer(torch.add, keeps_patches=True),
    ops.Concat: _concat,
    ops.Activation: _activation,
    ops.MaxPool: _max_pool,
}
