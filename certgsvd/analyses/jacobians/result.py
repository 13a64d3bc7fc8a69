"""What `certgsvd.jacobian` returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import JacobianClaim
from certgsvd.core.claims.trees import tree_tensors
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.jacobians.check import free_positions
from certgsvd.core.trees.check import Tree, leaf_count
from certgsvd.display import Displayed
from certgsvd.options import Verdict
from certgsvd.storage.certificates import Certifiable
from certgsvd.storage.contents import new_certificate


@dataclass(frozen=True, eq=False, repr=False)
class Jacobian(Displayed, Certifiable):
    """On the domain, low ≤ ∂fᵢ/∂xⱼ ≤ high, for the real-valued function f. Each is (outputs, flat inputs).

    They also bound the slope between any two inputs that differ in xⱼ alone. Some such slope is at most
    `attained_low`, and some at least `attained_high`. An end is infinite where nothing is proved, as it is
    for a pinned input. `ends` and `points` are as `core.claims.jacobians` has them.
    """

    network: Network
    domain: Domain
    ends: Mapping[str, Tensor]
    points: Tensor
    tree: Tree
    notes: tuple[str, ...] = ()

    @property
    def low(self) -> Tensor:
        return 0.0 - self._whole("bounds", math.inf)[1]

    @property
    def high(self) -> Tensor:
        return self._whole("bounds", math.inf)[0]

    @property
    def attained_low(self) -> Tensor:
        return 0.0 - self._whole("attained", -math.inf)[1]

    @property
    def attained_high(self) -> Tensor:
        return self._whole("attained", -math.inf)[0]

    @property
    def leaves(self) -> int:
        return leaf_count(self.tree)

    @public
    def witness(self, output: int, input: int, highest: bool) -> Tensor:
        """The two inputs (2, *shape) that attain an end of one derivative, with the lower xⱼ first."""
        free = free_positions(self.network.graph, self.domain).tolist()
        if input not in free or not 0 <= output < self.network.output_size:
            raise InputError(f"there is no derivative of output {output} along input {input} here")
        end = int(not highest), output, free.index(input)
        pair, step = self.points[self.ends["starts"][end]].flatten().repeat(2, 1), self.ends["steps"][end]
        pair[int(step > 0), input] += step
        return pair.view(2, *self.network.input_shape)

    @public
    def verdict(self, signs: Any) -> Verdict:
        """Whether each output never falls along an input whose sign is 1, and never rises where it is −1.

        `signs` broadcast to (outputs, inputs), and 0 asks nothing.
        """
        wanted = required_ends(signs, self.network, self.domain)
        if (self.ends["bounds"][wanted] <= 0).all():
            return "proved"
        return "refuted" if (self.ends["attained"][wanted] > 0).any() else "not proved"

    def certificate(self) -> Certificate:
        tensors = {"points": self.points, **self.ends} | tree_tensors([self.tree])
        claim = JacobianClaim(points=len(self.points))
        return new_certificate(self.network, self.domain, claim, tensors, notes=self.notes)

    def _whole(self, key: str, fill: float) -> Tensor:
        graph = self.network.graph
        whole = self.points.new_full((2, graph.output.size, graph.input.size), fill)
        return whole.index_copy(2, free_positions(graph, self.domain), self.ends[key])


def required_ends(signs: Any, network: Network, domain: Domain) -> Tensor:
    """Which ends (2, outputs, free inputs) the signs require to be at most 0, on a fitted domain."""
    shape, free = (network.output_size, network.graph.input.size), free_positions(network.graph, domain)
    try:
        signs = torch.as_tensor(signs, dtype=torch.float64).cpu().expand(shape)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"the signs must broadcast to {shape}: outputs by inputs") from None
    if not ((signs == 0) | (signs.abs() == 1)).all() or not signs.any():
        raise InputError("each sign must be 1, −1 or 0, and not all may be 0, or every model would pass")
    if len(pinned := signs.index_fill(1, free, 0).any(0).nonzero()):
        raise InputError(
            f"the domain pins input {int(pinned[0])}, so every model is monotone in it; widen it"
        )
    return torch.stack([signs < 0, signs > 0])[..., free]


def signs_for(network: Network, sign: int, inputs: Sequence[int], outputs: Sequence[int] | None) -> Tensor:
    """That sign for those inputs, and for those outputs or else all. The others are 0."""
    masks = []
    for name, chosen, size in (
        ("output", outputs, network.output_size),
        ("input", inputs, network.graph.input.size),
    ):
        if wrong := [index for index in chosen or () if not 0 <= index < size]:
            raise InputError(f"there is no {name} {wrong[0]}: they are 0 to {size - 1}")
        masks.append(torch.zeros(size))
        masks[-1][slice(None) if chosen is None else list(chosen)] = 1
    return sign * torch.outer(*masks)
