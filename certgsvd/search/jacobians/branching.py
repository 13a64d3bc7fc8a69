"""Chooses where to split a piece, by how much each symbol of its system can move the worst quantity."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import ops
from certgsvd.core.jacobians.check import Measure
from certgsvd.core.jacobians.secants import System
from certgsvd.core.trees.subproblems import Roots, Subproblems
from certgsvd.search.trees.inputs import NARROWEST

# Where an activation's slope jumps. A clamp's parameters say where.
KINKS = {"relu": (0.0, 0.0), "leaky_relu": (0.0, 0.0), "elu": (0.0, 0.0), "hardswish": (-3.0, 3.0)}
# The worst direction is known only roughly, so the others count for this much.
OTHERS = 0.1


def singular_vectors(matrices: Tensor) -> Tensor:
    """A full basis of right singular vectors, as rows, with the first for the largest value."""
    scaled = (matrices / matrices.abs().amax((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
    return torch.linalg.eigh(scaled.mT @ scaled).eigenvectors.mT.flip(1)


class Brancher:
    """`kinks` (2, entries) has up to two points of each entry's range at which a slope jumps, or NaN."""

    def __init__(self, measure: Measure, roots: Roots) -> None:
        self.measure, self.free, graph = measure, measure.free, measure.graph
        whole = roots.whole()
        self.kinks = torch.full_like(whole.low, math.nan).repeat(2, 1)
        self.widths = (whole.high - whole.low)[0, self.free]
        self.entrywise = all(isinstance(graph.nodes[i].op, ops.Activation) for i in graph.nonlinear)
        for node in graph.nodes:
            if isinstance(node.op, ops.Activation):
                points = node.op.parameters if node.op.kind == "clamp" else KINKS.get(node.op.kind, ())
                for own, point in zip(self.kinks, points, strict=False):
                    own[roots.places[node.inputs[0]]].view(node.shape)[...] = point

    def choose(
        self, parts: Subproblems, system: System, bases: Tensor, worst: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For each piece an entry, or −1 if no split can help, and the value at which to split it.

        A kink is split where one outweighs the best input's share in all symbols, and else that input.
        """
        if not system.symbols:
            return torch.full_like(worst, -1), torch.zeros_like(parts.level)
        low, high = (end.gather(1, system.entries) for end in (parts.low, parts.high))
        first, second = self.kinks[:, system.entries]
        kinks = first.where((low < first) & (first < high), second)
        kinked = (low < kinks) & (kinks < high)
        scores = _influences(system, *self._sides(system, bases, worst)).nan_to_num(0, 0)
        scores = scores * (kinked | _is_wide(low, high))
        best, symbols = scores.max(1, keepdim=True)
        entries = system.entries.gather(1, symbols).where(best > 0, -1)[:, 0]
        values = kinks.where(kinked, _middles(low, high)).gather(1, symbols)[:, 0]
        if not self.measure.domain.is_bounded:
            return entries, values
        low, high = parts.low[:, self.free], parts.high[:, self.free]
        moves = self._shares(self.gradients(system).abs(), high - low)
        gains, axes = ((scores[:, None] @ moves)[:, 0].nan_to_num(0) * _is_wide(low, high)).max(
            1, keepdim=True
        )
        by_input = (gains > len(self.free) * best * kinked.gather(1, symbols))[:, 0]
        middles = _middles(low, high).gather(1, axes)[:, 0]
        return self.free[axes[:, 0]].where(by_input, entries), middles.where(by_input, values)

    def _shares(self, gradients: Tensor, widths: Tensor) -> Tensor:
        """Each input's share (B, symbols, free) in what moves each symbol's factor."""
        if not self.entrywise:
            # A product's factor is moved by the other operand, and a norm's by its whole row.
            usual = F.normalize(gradients * self.widths, p=1, dim=2, eps=1e-300).mean(1, keepdim=True)
            gradients = (usual / self.widths).expand_as(gradients)
        return F.normalize(gradients * widths[:, None], p=1, dim=2, eps=1e-300)

    def gradients(self, system: System) -> Tensor:
        """Each symbol's q in the free inputs, with the factors at their centres: (B, symbols, free)."""
        if self.measure.transposed:
            return system.matrix[:, system.symbols :, system.inputs :].mT
        return system.matrix[:, : system.symbols, : system.inputs]

    def _sides(self, system: System, bases: Tensor, worst: Tensor) -> tuple[Tensor, Tensor]:
        """u and v, for which the worst quantity is about u·Jv."""
        central, norm, transposed = system.central, self.measure.norm, self.measure.transposed
        rows, columns = central.shape[1:]
        if norm is None:
            free, outputs = len(self.free), self.measure.graph.output.size
            u, v = (
                F.one_hot(worst // free % outputs, outputs).double(),
                F.one_hot(worst % free, free).double(),
            )
            return (v, u) if transposed else (u, v)
        if norm == 2:
            v = bases[:, 0].double()
            return (central @ v[..., None])[..., 0], v
        if (norm == 1) != transposed:
            v = F.one_hot(central.abs().sum(1).argmax(1), columns).double()
            return (central @ v[..., None])[..., 0].sign(), v
        u = F.one_hot(central.abs().sum(2).argmax(1), rows).double()
        return u, (u[:, None] @ central)[:, 0].sign()


def _influences(system: System, u: Tensor, v: Tensor) -> Tensor:
    """How large each symbol can be along v, times how far it can move u·Δy: (B, symbols)."""

    def along(matrix: Tensor, vector: Tensor) -> Tensor:
        vector = F.normalize(vector, math.inf, eps=1e-300)
        return (matrix @ vector[..., None]).abs() + OTHERS * matrix.abs().mean(2, keepdim=True)

    count, inputs = system.symbols, system.inputs
    q, a = along(system.matrix[:, :count, :inputs], v), along(system.matrix[:, count:, inputs:].mT, u)
    among, upper = -system.matrix[:, :count, inputs:].abs(), False
    q = torch.linalg.solve_triangular(among, q, upper=upper, unitriangular=True)
    return (q * torch.linalg.solve_triangular(among.mT, a, upper=not upper, unitriangular=True))[..., 0]


def _is_wide(low: Tensor, high: Tensor) -> Tensor:
    return (high - low >= NARROWEST * torch.maximum(-low, high)) & (high > low)


def _middles(low: Tensor, high: Tensor) -> Tensor:
    """For an infinite end, a point that doubles its distance from the other with each split."""
    beyond = torch.where(low.isfinite(), low + low.abs() + 1, high - high.abs() - 1)
    return (low / 2 + high / 2).where((high - low).isfinite(), beyond.nan_to_num(0, 0, 0))
