"""A loaded model: its graph, and the original that the graph was replayed against."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_numbers
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Shape


@dataclass(frozen=True, eq=False)
class Network:
    """A model as the function f that claims are about, which `graph` defines in exact arithmetic.

    `original` runs the source model in its own runtime and precision, with any input
    normalisation: (batch, *input_shape) in, (batch, output_size) out, on the CPU. `mean` and `std`
    are that normalisation, which the graph holds too. `dtypes` are the floating-point types that the
    source model computes in. `default_normalization` says that `mean` and `std` are those that the
    model was published with, and that the user gave none. `classes` are the labels that the source model
    predicts, in its outputs' order, and `input_limits` those that it clips its inputs to, if it states any.
    """

    graph: Graph
    original: Callable[[Tensor], Tensor]
    name: str
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    dtypes: frozenset[torch.dtype] = frozenset({torch.float32})
    default_normalization: bool = False
    classes: tuple[int, ...] | tuple[str, ...] | None = None
    input_limits: tuple[list[float], list[float]] | None = None

    @property
    def input_shape(self) -> Shape:
        """The shape of one sample, with no batch axis."""
        return self.graph.input.shape

    @property
    def output_size(self) -> int:
        return self.graph.output.size

    def __call__(self, x: Tensor) -> Tensor:
        """The certified function on a batch, in float64, as (batch, output_size)."""
        x = as_numbers(x, "the input").to(self.graph.device)
        if not x.ndim or x.shape[1:].numel() != self.graph.input.size:
            raise InputError(
                f"{self.name} takes a batch of samples of shape {self.input_shape}, with the batch axis "
                f"first, not {tuple(x.shape)}; for one sample, pass x[None]"
            )
        return evaluate(self.graph, x)

    def __repr__(self) -> str:
        return f"<Network {self.name!r}: inputs of shape {self.input_shape}, {self.output_size} outputs>"
