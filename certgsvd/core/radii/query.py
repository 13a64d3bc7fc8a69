"""What the radii of one run or one certificate are about."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import Balls, Problem
from certgsvd.core.crown.region import Region
from certgsvd.core.ellipsoids.check import Proof
from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.forms.form import Form, form_of
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import PRODUCTS
from certgsvd.core.lipschitz.blocks import Matrices, Unit, bound_units, compose
from certgsvd.core.lipschitz.distances import Distances
from certgsvd.core.options import Arithmetic, Progress, silent
from certgsvd.core.radii.classifier import Classifier

# A chunk holds at most so many samples, and so many entries of their inputs and margins.
CHUNK_SAMPLES = {"cpu": 128, "cuda": 4096}
CHUNK_ENTRIES = 2**24


@dataclass(frozen=True)
class Constants:
    """The block bounds and the Lipschitz proof, on all of Rⁿ, of a graph that ends at the logits."""

    graph: Graph
    units: Sequence[Unit]
    proof: Proof

    @staticmethod
    def of(
        graph: Graph,
        matrices: Matrices,
        prove: Callable[[Sequence[Unit]], Proof],
        progress: Progress = silent,
    ) -> "Constants | None":
        """None for a model that has no global bound."""
        if any(isinstance(node.op, PRODUCTS) for node in graph.nodes):
            return None  # their rules rest on magnitudes that an execution can exceed
        try:
            units = bound_units(graph, {}, matrices, progress)
        except UnsupportedModel:
            return None
        return Constants(graph, units, prove(units))

    @cached_property
    def distances(self) -> Distances:
        return Distances(self.graph, self.units, self.proof.sections)

    @cached_property
    def form(self) -> Form:
        return form_of(self.graph, self.units, self.proof)


@dataclass(frozen=True, eq=False)
class Query:
    """Do decisions hold on balls of the `norm` within the `domain`, which is fitted on the graph's device?"""

    classifier: Classifier
    norm: float
    domain: Domain
    constants: Constants | None
    # Work that is the same for every sample.
    shared: dict[str, Tensor] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.classifier.graph

    def least_margins(self, labels: Tensor) -> Tensor:
        return self.classifier.least_margins(labels)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.classifier.arithmetic

    @property
    def rounds(self) -> bool:
        """Whether claims cover an execution that rounds."""
        return self.arithmetic != Arithmetic.REAL

    @property
    def euclidean(self) -> float:
        """The L2 radius of the norm's unit ball."""
        return 1.0 if self.norm == 2 else math.nextafter(math.sqrt(self.graph.input.size), math.inf)

    @property
    def chunk_size(self) -> int:
        return self.chunk_size_on(self.graph.device.type)

    def chunk_size_on(self, device_type: str) -> int:
        entries = self.graph.input.size + (self.classifier.margin_count + 1) ** 2
        return min(CHUNK_SAMPLES[device_type], max(CHUNK_ENTRIES // entries, 1))

    def region(self, x: Tensor, radii: Tensor) -> Region:
        return Region(x, radii, self.norm, self.domain)

    def problem(self, x: Tensor, radii: Tensor, with_balls: bool = False) -> Problem:
        return Problem(self.graph, self.region(x, radii), self.arithmetic, self.balls if with_balls else {})

    @cached_property
    def balls(self) -> Balls:
        """Lipschitz constants of inner nodes, for CROWN's L2 offsets."""
        if self.constants is None or self.norm != 2:
            return {}
        bounds = {index: float(bound) for index, bound in compose(self.constants.units).items()}
        return {
            index: torch.tensor(bound, dtype=torch.float64, device=self.graph.device)
            for index, bound in bounds.items()
            if bound < math.inf
        }
