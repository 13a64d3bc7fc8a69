"""The graph's operations, as data. What each analysis does with them is in that analysis's table.

Every constant is exactly the number that the model stores: nothing here is merged or rounded.
Shapes and axes are those of one sample as the source model sees it, so they usually start with
a batch axis of length 1. Evaluators put their own batch axis in front of that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Input:
    """The model's input."""


@dataclass(frozen=True, eq=False)
class Dense:
    """`weight` (out × in) applied along one axis, plus `bias` (out).

    `executed_terms` is how many terms the source model adds up for one output, where that is more
    than a row holds: a pooling window is split into one Dense per axis. `executed_error` bounds,
    entry by entry, how far the weights that a float32 runtime works out can be from `weight`.
    """

    weight: Tensor
    bias: Tensor | None
    axis: int
    executed_terms: int = 0
    executed_error: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Conv:
    """Cross-correlation of a (N, C, *space) tensor, with torch's weight layout.

    `padding` is what precedes each spatial axis; the node's shape settles what follows it. It holds
    zeros unless `circular`, where the stride divides the input's size and no output repeats.
    """

    weight: Tensor
    bias: Tensor | None
    stride: Shape
    dilation: Shape
    padding: Shape
    groups: int
    circular: bool = False


@dataclass(frozen=True, eq=False)
class ConvTranspose:
    """The adjoint of the zero-padded Conv with these fields, plus `bias`."""

    weight: Tensor
    bias: Tensor | None
    stride: Shape
    dilation: Shape
    padding: Shape
    groups: int


@dataclass(frozen=True, eq=False)
class Affine:
    """(x − center)·scale/divisor + shift, entry by entry; with `eps`, √(divisor + eps) divides.

    Each constant has the node's rank and broadcasts to its shape.
    """

    center: Tensor
    scale: Tensor
    divisor: Tensor
    shift: Tensor
    eps: float | None = None


@dataclass(frozen=True, eq=False)
class Gather:
    """Each output is the input's entry at a flat `index`, or 0 where the index is −1."""

    index: Tensor


@dataclass(frozen=True, eq=False)
class Reshape:
    """The same entries in the same order, in the node's shape."""


@dataclass(frozen=True, eq=False)
class Add:
    """The sum of two tensors of one shape."""


@dataclass(frozen=True, eq=False)
class Concat:
    axis: int


@dataclass(frozen=True, eq=False)
class Activation:
    """A function from `activations.CURVES`, entry by entry. Its parameters broadcast like Affine's."""

    kind: str
    parameters: tuple[Tensor, ...] = ()


@dataclass(frozen=True, eq=False)
class MaxPool:
    """The largest entry in each window of a (N, C, *space) tensor.

    `windows` is (outputs per channel, window size), of flat positions in the space. A window that
    overhangs the edge repeats one of its own positions.
    """

    windows: Tensor


@dataclass(frozen=True, eq=False)
class Normalize:
    """x/√(mean(x²) + eps) along the last axis, after subtracting the mean if `centered`."""

    eps: float
    centered: bool


@dataclass(frozen=True, eq=False)
class Softmax:
    """Where `keep` (broadcast like Affine's constants) is False, the input counts as −∞.

    It keeps at least one entry of each row, and goes only with the plain softmax.
    """

    axis: int
    log: bool
    keep: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Length:
    """√(Σx² + eps) along the last axis, which shrinks to length 1."""

    eps: float


@dataclass(frozen=True, eq=False)
class Multiply:
    """The product of two tensors of one shape, entry by entry."""


@dataclass(frozen=True, eq=False)
class MatMul:
    """(…, m, k) times (…, k, n), with the same leading axes."""


@dataclass(frozen=True, eq=False)
class Custom:
    """A user's layer, of which only what its registered rule states is known (lemma `user-rule`).

    `module` is a float64 copy on the CPU, and `fingerprint` stands for it in the graph's digest. It is
    `batched` if it takes many samples along its first axis. Where autograd cannot follow it, the searches
    run it through `differenced`, which adds a gradient.
    """

    lipschitz: float
    float32_error: float
    fingerprint: str
    module: nn.Module = field(compare=False)
    batched: bool = field(default=False, compare=False)
    differenced: Callable[..., Tensor] | None = field(default=None, compare=False)


LINEAR = (Dense, Conv, ConvTranspose, Affine, Gather, Reshape, Add, Concat)
PRODUCTS = (Multiply, MatMul)
Op = (
    Input | Dense | Conv | ConvTranspose | Affine | Gather | Reshape | Add | Concat
    | Activation | MaxPool | Normalize | Softmax | Length | Multiply | MatMul | Custom
)  # fmt: skip
