"""Multipliers for the ellipsoid bound, from a low-rank ascent on its SDP's dual. Untrusted.

Let Δ be the difference between a tensor's values at two inputs. In the relaxed graph each nonlinear node is a
sector: Δout = center·Δin + w, with ‖w‖ ≤ radius·‖Δin‖ in each group of entries. The semidefinite program
(SDP) of LipSDP seeks one multiplier for each group, so as to prove the least L with ‖Δf‖ ≤ L·‖Δx‖.

Its dual asks for the largest ‖Δf‖/‖Δx‖, the gain, when each entry of a Δ is a vector with one number for each
of several columns. The best w points along the adjoint, so the ascent is a power iteration that forms no
matrix: the columns go forward, then back. At its fixed point a group's multiplier is
gain·‖Δin‖/(radius·‖adjoint‖), and the gain is the SDP's optimum.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import linear
from certgsvd.core.graph.graph import Graph, Node, walk_to_output
from certgsvd.core.graph.ops import LINEAR, Shape
from certgsvd.core.rigor.lanczos import estimate_largest

AtSector = Callable[[Node[Any], Tensor], Tensor]
Walk = Callable[[Graph, Tensor, AtSector], Tensor]
Multipliers = dict[str, Tensor]

MOMENTUM = 0.8
# Keeps the parts of the graph that the optimum ignores excited, so that their ratios mean something.
NOISE = 1e-5
# A group that reaches nothing gets a multiplier this far above the others; one that nothing reaches, below.
IDLE = 1e6
# Gains and widenings stay within this factor of 1, since Python's powers raise where torch's overflow.
WIDEST = 1e300


def forward(graph: Graph, x: Tensor, at_sector: AtSector) -> Tensor:
    return walk_to_output(graph, {**dict.fromkeys(LINEAR, linear.forward), Sector: at_sector}, x)


def backward(graph: Graph, y: Tensor, at_sector: AtSector) -> Tensor:
    values = {graph.output.index: y}
    for node in reversed(graph.nodes[1:]):
        adjoint = values.pop(node.index)
        sent = linear.adjoint(node, adjoint) if node.is_linear else (at_sector(node, adjoint),)
        for source, part in zip(node.inputs, sent, strict=True):
            values[source] = values[source] + part if source in values else part
    return values[0]


def group_sums(products: Tensor, groups: Shape) -> Tensor:
    return products.sum_to_size(1, *groups)[0]


def _unit(vectors: Tensor, groups: Shape) -> tuple[Tensor, Tensor]:
    """The vectors with length 1 in each group, and their lengths."""
    lengths = group_sums(vectors.square(), groups).sqrt()
    return vectors * lengths.clamp(min=torch.finfo(vectors.dtype).tiny ** 0.5).reciprocal(), lengths


class Ascent:
    """The iteration on a relaxed graph. `graph` may be replaced by one with other slopes."""

    noise = NOISE
    # The axes that the sectors have before their nodes' own.
    stack: Shape = ()

    def __init__(self, graph: Graph, columns: int, dtype: torch.dtype, seed: int) -> None:
        self.graph, self.dtype, self.gain = graph.to(dtype=dtype), dtype, 1.0
        self.generator = torch.Generator(graph.device).manual_seed(seed)
        self.sectors = [node for node in graph.nodes[1:] if not node.is_linear]
        self.x = self._random(columns, *graph.input.shape)
        pushes = ((node, self._random(columns, *node.shape)) for node in self.sectors)
        self.pushes = {
            node.index: _unit(push.view(columns, *self.stack, *node.shape), node.op.groups)[0]
            for node, push in pushes
        }
        self.inputs: dict[int, tuple[Tensor, Tensor]] = {}
        self.adjoint_lengths: dict[int, Tensor] = {}

    def step(self) -> None:
        # Both sweeps start at the root of 1/gain, which centres them in the dtype's range.
        size = self.gain**-0.5
        length, gradient = self._measured(self._read(self._walk(forward, self.x * size, self._push)))
        if not 1 / WIDEST < length / size < WIDEST:
            raise ProofFailure("the search for multipliers overflowed or found no slope")
        self.gain = length / size
        x = self._walk(backward, self._jittered(self._read(gradient)) * size, self._pull)
        x = self._jittered((1 + MOMENTUM) * x / self._norm(x) - MOMENTUM * self.x)
        self.x = x / self._norm(x)

    def held_gain(self) -> Tensor:
        """The gain with the columns and pushes held fixed, differentiable in the graph's constants.

        At the ascent's fixed point its gradient is that of the SDP's optimum, by Danskin's theorem.
        """

        def push(node: Node[Any], z: Tensor) -> Tensor:
            # Unlike a root of squares, this length has a finite gradient at 0.
            length = group_sums(z * _unit(z.detach(), node.op.groups)[0], node.op.groups)
            return self._pushed(node, z, length)

        size = self.gain**-0.5
        return self._read(forward(self.graph, self.x * size, push)).norm() / size

    def multipliers(self) -> Multipliers:
        """Those of the last step, in float64. They are a little too small until the ascent converges."""
        radii = {node.op.key: self.graph.nodes[node.index].op.radius.double() for node in self.sectors}
        return made_finite({key: ratio / radii[key] for key, ratio in self.ratios().items()})

    def ratios(self) -> Multipliers:
        """The multipliers times their sectors' radii, which carry over to other slopes."""
        lengths = (
            (node, self.inputs[node.index][1], self.adjoint_lengths[node.index]) for node in self.sectors
        )
        return {node.op.key: self.gain * own.double() / adjoint.double() for node, own, adjoint in lengths}

    def excess(self, multipliers: Multipliers, most_steps: int, tolerance: float) -> float:
        """The norm of (x, w) ↦ (sectors' inputs, output/gain) in the multipliers' units: 1 at best."""
        return max(float(self._squared_excess(multipliers, 1, most_steps, tolerance)), 1.0) ** 0.5

    def _squared_excess(
        self, multipliers: Multipliers, columns: int, most_steps: int, tolerance: float
    ) -> Tensor:
        roots = {node.index: multipliers[node.op.key].sqrt().to(self.dtype) for node in self.sectors}
        sizes = [self.graph.input.size, *(node.size for node in self.sectors)]
        size = self.gain**-0.5

        def multiply(vectors: Tensor) -> Tensor:
            x, *parts = (vectors * size).split(sizes, 1)
            pushes, inputs = dict(zip(roots, parts, strict=True)), {}

            def push(node: Node[Any], z: Tensor) -> Tensor:
                inputs[node.index] = z / roots[node.index]
                own = pushes[node.index].reshape(-1, *self.stack, *node.shape)
                w = node.op.radius * roots[node.index] * own
                return w if node.op.center is None else w.addcmul_(node.op.center, z)

            def pull(node: Node[Any], v: Tensor) -> Tensor:
                pushes[node.index] = (node.op.radius * roots[node.index] * v).reshape(len(vectors), -1)
                z = inputs[node.index] * ((node.op.radius != 0) / (roots[node.index] * size**2))
                return z if node.op.center is None else z.addcmul_(node.op.center, v)

            y = self._read(self._walk(forward, x.reshape(-1, *self.graph.input.shape), push))
            x = self._walk(backward, self._read(y / self.gain), pull)
            return torch.cat([x.reshape(len(x), -1), *pushes.values()], 1) * size

        return estimate_largest(multiply, self._random(columns, sum(sizes)), most_steps, tolerance)

    def _walk(self, direction: Walk, vectors: Tensor, at_sector: AtSector) -> Tensor:
        return direction(self.graph, vectors, at_sector)

    def _norm(self, vectors: Tensor) -> Tensor:
        return vectors.norm()

    def _random(self, columns: int, *shape: int) -> Tensor:
        noise = torch.randn(
            columns, *shape, generator=self.generator, dtype=self.dtype, device=self.graph.device
        )
        return noise / math.sqrt(noise.numel())

    def _jittered(self, vectors: Tensor) -> Tensor:
        noise = self._random(len(vectors) // math.prod(self.stack), *vectors.shape[1:])
        return vectors + self.noise * self._norm(vectors) * noise

    def _measured(self, y: Tensor) -> tuple[float, Tensor]:
        """The norm of the output that the ascent raises, and its gradient."""
        length = float(y.norm())
        return length, y / length

    def _read(self, y: Tensor) -> Tensor:
        """A symmetric map of each column's output, after which it is measured."""
        return y

    def _push(self, node: Node[Any], z: Tensor) -> Tensor:
        self.inputs[node.index] = _unit(z, node.op.groups)
        return self._pushed(node, z, self.inputs[node.index][1])

    def _pushed(self, node: Node[Any], z: Tensor, length: Tensor) -> Tensor:
        w = node.op.radius * length * self.pushes[node.index]
        return w if node.op.center is None else w.addcmul_(node.op.center, z)

    def _pull(self, node: Node[Any], v: Tensor) -> Tensor:
        groups = node.op.groups
        along, self.adjoint_lengths[node.index] = _unit(v, groups)
        push, _ = _unit(self.pushes[node.index].lerp(along, 1 + MOMENTUM), groups)
        self.pushes[node.index] = push
        z = node.op.radius * group_sums(v * push, groups) * self.inputs[node.index][0]
        return z if node.op.center is None else z.addcmul_(node.op.center, v)


def made_finite(multipliers: Multipliers) -> Multipliers:
    """With positive and finite values for the groups that reach nothing, or that nothing reaches."""
    usable = {key: own[(own > 0) & own.isfinite()] for key, own in multipliers.items()}
    ends = {key: [float(end) for end in own.aminmax()] for key, own in usable.items() if len(own)}
    # A sector that nothing reaches has no scale of its own, and must not drown those that have.
    idle = [min([1.0, *(least for least, _ in ends.values())]), 1.0]
    found = {}
    for key, own in multipliers.items():
        least, most = ends.get(key, idle)
        found[key] = own.nan_to_num(most, most * IDLE).clamp(min=least / IDLE)
    return found


def depths(graph: Graph) -> dict[str, int]:
    """For each sector, the most sectors on a path up to and including it."""
    depth, found = [0], {}
    for node in graph.nodes[1:]:
        depth.append(max(depth[source] for source in node.inputs) + (not node.is_linear))
        if not node.is_linear:
            found[node.op.key] = depth[-1]
    return found


def widened(graph: Graph, multipliers: Multipliers, excess: float) -> Multipliers:
    """Multipliers that are admissible if `excess` is right, at a cost of that factor for each level."""
    levels = depths(graph)
    if not 2 * max(levels.values(), default=0) * math.log(excess) < math.log(WIDEST):
        raise ProofFailure("the search found no usable multipliers")
    return {key: multipliers[key] * excess ** (2 * depth) for key, depth in levels.items()}
