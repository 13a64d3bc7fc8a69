"""A loaded model: its graph, and the original that the graph was replayed against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Reshape, Shape

NORMALIZATION = 2


@dataclass(frozen=True, eq=False)
class Network:
    """A model as the function f that claims are about, which `graph` defines in exact arithmetic.

    `original` runs the source model in its own runtime and precision, with any input
    normalisation: (batch, *input_shape) in, (batch, output_size) out, on the CPU. `mean` and `std`
    are that normalisation, which the graph holds too. `dtypes` are the floating-point types that the
    source model computes in. `default_normalization` says that `mean` and `std` are those that the
    model was published with, and that the user gave none.
    """

    graph: Graph
    original: Callable[[Tensor], Tensor]
    name: str
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    dtypes: frozenset[torch.dtype] = frozenset({torch.float32})
    default_normalization: bool = False

    @property
    def input_shape(self) -> Shape:
        """The shape of one sample, with no batch axis."""
        return self.graph.input.shape

    @property
    def output_size(self) -> int:
        return self.graph.output.size

    def __call__(self, x: Tensor) -> Tensor:
        """The certified function on a batch, in float64, as (batch, output_size)."""
        return evaluate(self.graph, x.to(self.graph.device, torch.float64))

    def as_certified(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> "Network":
        """The network that a certificate with this mean and std is about, if it is about this model.

        One with neither is about the model without its default normalisation, or without an idle one.
        """
        idle = (
            self.mean is not None and self.std is not None and (set(self.mean), set(self.std)) == ({0}, {1})
        )
        if mean is not None or std is not None or not (self.default_normalization or idle):
            return self
        trailing = [1] * (len(self.input_shape) - 1)
        center, divisor = (
            torch.tensor(v, dtype=torch.float64).view(-1, *trailing) for v in (self.mean, self.std)
        )

        def original(x: Tensor) -> Tensor:
            return self.original(x.cpu().reshape(len(x), *self.input_shape) * divisor + center)

        graph = _without_normalization(self.graph)
        return replace(self, graph=graph, original=original, mean=None, std=None, default_normalization=False)


def _without_normalization(graph: Graph) -> Graph:
    """A normalised graph starts with the input, its reshape to a batch of one, and the normalisation."""
    nodes = list(graph.nodes)
    for index in graph.consumers[NORMALIZATION]:
        # The front ends merge two reshapes in a row.
        source = nodes[0 if isinstance(nodes[index].op, Reshape) else 1]
        read = [source if i == NORMALIZATION else nodes[i] for i in nodes[index].inputs]
        nodes[index] = replace(
            nodes[index],
            inputs=tuple(node.index for node in read),
            input_shapes=tuple(node.shape for node in read),
        )
    return replace(graph, nodes=tuple(nodes)).up_to(graph.output.index)
