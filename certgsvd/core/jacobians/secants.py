"""All the secant matrices of a graph on given ranges, as one linear system (lemma `secant-system`).

Take two inputs at which each node that a nonlinear node reads lies in its range, and write Δ for the
difference of a tensor's two values. Each nonlinear node multiplies some Δs by unknown *factors*, which lie in
intervals c ± r: an activation's slopes, say. So Δy = JΔx for a *secant matrix* J. A factor with r > 0 gives a
*symbol* w = δ·q, where q is r times the Δ that it multiplies, and |δ| ≤ 1. Then Δy and each q are linear in
the free entries of Δx and in earlier symbols. This is the linear fractional form of robust control.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.evaluate import windows_of
from certgsvd.core.graph.graph import Graph, Node, rule_for, walk_to_output
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import TINY, divided, down, gamma, inflate, mean, norm_down, norm_up, up
from certgsvd.core.trees.subproblems import ranged_nodes

# No system has more rows and columns together, so that one allowance covers every rounding in its bounds.
MOST_TERMS = 2**15


@dataclass(frozen=True, eq=False)
class System:
    """For each of B pieces, `matrix` takes (Δx, symbols) to (their q, Δy): (B, U + outputs, inputs + U).

    The symbols come in blocks of the given `widths`, and each q reads only the blocks before its own. Every
    secant matrix is one of the system's, plus a matrix whose entries add up to at most `error` (B,) in size.
    `entries` (B, U) says whose range each symbol's factor rests on.
    """

    matrix: Tensor
    widths: tuple[int, ...]
    error: Tensor
    entries: Tensor

    @property
    def symbols(self) -> int:
        return sum(self.widths)

    @property
    def inputs(self) -> int:
        return self.matrix.shape[2] - self.symbols

    @property
    def central(self) -> Tensor:
        """The secant matrices (B, outputs, inputs) with each factor at its centre."""
        return self.matrix[:, self.symbols :, : self.inputs]

    def transposed(self) -> "System":
        """The system of the transposed matrices. Its symbols come in the opposite order."""
        inner, outer = self.matrix.tensor_split([self.symbols], 1)
        left, right = torch.cat([outer, inner.flip(1)], 1).tensor_split([self.inputs], 2)
        matrix = torch.cat([right.flip(2), left], 2).mT.contiguous()
        return System(matrix, self.widths[::-1], self.error, self.entries.flip(1))


@dataclass(frozen=True, eq=False)
class _Form:
    """A node's flat Δ is (Δx, symbols)·`matrix` (B, K, n), give or take `error` (B, n), if ‖Δx‖∞ ≤ 1.

    `size` (B, n) bounds the sum of the terms' magnitudes. Symbols past the first K have no part in it.
    """

    matrix: Tensor
    size: Tensor
    error: Tensor

    def __getitem__(self, places: Tensor) -> "_Form":
        """The entries at those places (B, m)."""
        columns = places[:, None].expand(-1, self.matrix.shape[1], -1)
        return _Form(
            self.matrix.gather(2, columns), self.size.gather(1, places), self.error.gather(1, places)
        )

    def padded(self, count: int) -> Tensor:
        missing = count - self.matrix.shape[1]
        return F.pad(self.matrix, (0, 0, 0, missing)) if missing else self.matrix


class _Pass:
    """`sizes` (B, K) bounds each free input's Δ and each symbol so far."""

    def __init__(self, graph: Graph, low: Tensor, high: Tensor, inputs: int) -> None:
        self.low, self.high, self.places = low, high, ranged_nodes(graph)
        self._room = MOST_TERMS - inputs - graph.output.size
        self._take_room(0)
        self.sizes, self.blocks, self.entries = low.new_ones(len(low), inputs), list[Tensor](), list[Tensor]()

    def entries_of(self, index: int) -> Tensor:
        """The places (B, size) of a node's ranges."""
        place = self.places[index]
        return torch.arange(place.start, place.stop, device=self.low.device).expand(len(self.low), -1)

    def ends(self, entries: Tensor) -> activations.Interval:
        return self.low.gather(1, entries), self.high.gather(1, entries)

    def ball(self, node: Node[Any]) -> Ball:
        """Around the ranges of the node's one input, as (B, *input shape)."""
        ends = self.ends(self.entries_of(node.inputs[0]))
        return Ball.between(*ends).rearranged(lambda t: t.view(-1, *node.input_shapes[0]))

    def mapped(
        self, forward: Callable[..., Tensor], unsigned: Callable[..., Tensor], roundings: int, *forms: _Form
    ) -> _Form:
        """Through a linear map on flat batches, of which `unsigned` has the terms' magnitudes."""
        count, batch = max(form.matrix.shape[1] for form in forms), len(self.low)
        matrix = forward(*(form.padded(count).flatten(0, 1) for form in forms)).reshape(batch, count, -1)
        pairs = (torch.cat([form.size, form.error + gamma(roundings + 2) * form.size]) for form in forms)
        size, error = inflate(unsigned(*pairs), roundings + 4).reshape(2, batch, -1)
        return _Form(matrix, size, error + self._underflow)

    def summed(self, terms: int, *forms: _Form) -> _Form:
        """The sum of the forms, and of each run of so many entries."""

        def total(*parts: Tensor) -> Tensor:
            return torch.stack(parts).sum(0).unflatten(1, (-1, terms)).sum(2)

        return self.mapped(total, total, terms + len(forms), *forms)

    def scaled(self, form: _Form, least: Tensor, most: Tensor, entries: Tensor) -> _Form:
        """Each entry times a factor between `least` and `most`, which rests on one of the `entries`."""
        least, most = (end.reshape(len(entries), -1) for end in (least, most))
        factor, known, count = Ball.between(least, most), least == most, self.sizes.shape[1]
        centre, radius = least.where(known, factor.mid), factor.rad.masked_fill(known, 0)
        matrix = form.padded(count)
        reach = (self.sizes[:, None] @ matrix.abs())[:, 0]
        size, steepest = inflate(reach, count), centre.abs() + radius
        error = inflate((form.error + gamma(4) * size + self._underflow) * steepest, 5) + self._underflow
        unknown, moved = reach * radius != 0, matrix * centre[:, None]
        if width := int(unknown.sum(1).max()):
            self._take_room(width)
            places = (~unknown).byte().argsort(dim=1, stable=True)[:, :width]
            block = replace(form, matrix=matrix)[places].matrix * radius.gather(1, places)[:, None]
            self.blocks.append(block.mT)
            self.entries.append(entries.gather(1, places))
            self.sizes = torch.cat([self.sizes, inflate(size * radius, 3).gather(1, places)], 1)
            moved = F.pad(moved, (0, 0, 0, width))
            moved[:, count:].scatter_(2, places[..., None], unknown.gather(1, places)[..., None].to(moved))
        return _Form(moved, inflate(size * steepest, 6), error)

    def _take_room(self, symbols: int) -> None:
        self._room -= 2 * symbols
        if self._room < 0:
            raise ProofFailure("the model's Jacobian has too many terms")

    @property
    def _underflow(self) -> Tensor:
        return TINY * self.sizes.sum(1, keepdim=True)


def _linear(run: _Pass, node: Node[Any], *forms: _Form) -> _Form:
    def through(own: Node[Any]) -> Callable[..., Tensor]:
        return lambda *flat: linear.forward(
            own, *(x.reshape(len(x), *shape) for x, shape in zip(flat, node.input_shapes, strict=True))
        )

    return run.mapped(through(node), through(linear.absolute(node)), linear.roundings(node), *forms)


def _activation(run: _Pass, node: Node[ops.Activation], x: _Form) -> _Form:
    entries = run.entries_of(node.inputs[0])
    low, high = (end.view(-1, *node.shape) for end in run.ends(entries))
    least, most = (end.expand_as(low) for end in activations.slopes(node.op, low, high))
    return run.scaled(x, least, most, entries)


def _max_pool(run: _Pass, node: Node[ops.MaxPool], x: _Form) -> _Form:
    """Δ of the entry with the highest lower end, plus a share of each rival's Δ less that one."""
    entries, batch = run.entries_of(node.inputs[0]), len(x.size)
    windows = windows_of(node, entries.reshape(batch, *node.input_shapes[0])).reshape(batch, node.size, -1)
    low, high = (end.view_as(windows) for end in run.ends(windows.flatten(1)))
    floor, choice = low.max(2, keepdim=True)
    leaders = windows.gather(2, choice).expand_as(windows)
    rivals = (~(high <= floor) & (windows != leaders)).flatten(1).to(low)
    own, leading = (x[part.flatten(1) - entries[:, :1]] for part in (windows, leaders))
    gaps = run.mapped(torch.sub, torch.add, 1, own, leading)
    wider = windows.where(high - low >= (high - low).gather(2, choice), leaders)
    shares = run.summed(windows.shape[2], run.scaled(gaps, 0 * rivals, rivals, wider.flatten(1)))
    return run.summed(1, shares, x[leaders[..., 0] - entries[:, :1]])


def _product(run: _Pass, node: Node[Any], *forms: _Form) -> _Form:
    """Δ(ab) = b′·Δa + a·Δb, for each term of each entry."""
    a, b = (
        run.entries_of(index).reshape(-1, *shape)
        for index, shape in zip(node.inputs, node.input_shapes, strict=True)
    )
    if isinstance(node.op, ops.MatMul):
        a, b = torch.broadcast_tensors(a[..., :, None, :], b.mT[..., None, :, :])
    a, b = (entries.reshape(len(entries), -1) for entries in (a, b))
    terms = [
        run.scaled(form[own - run.places[index].start], *run.ends(other), other)
        for form, index, own, other in zip(forms, node.inputs, (a, b), (b, a), strict=True)
    ]
    return run.summed(a.shape[1] // node.size, *terms)


def _length(run: _Pass, node: Node[ops.Length], x: _Form) -> _Form:
    """Δ of a length L is Σ g·Δx, where each g lies between the two values of x/L."""
    ball = run.ball(node)
    length = ENCLOSURE_RULES[ops.Length](node, ball)
    ratios = torch.stack([a / b for a in (ball.low, ball.high) for b in (length.low.relu(), length.high)])
    least, most = _within(1.0, down(ratios.amin(0)), up(ratios.amax(0)))
    return run.summed(ball.mid.shape[-1], run.scaled(x, least, most, run.entries_of(node.inputs[0])))


def _normalize(run: _Pass, node: Node[ops.Normalize], x: _Form) -> _Form:
    """For y = u/r, Δy = (Δu − y·Δr)/r′, and Δr is the mean of g·Δu, with g between the two values of y."""
    entries, u, width = run.entries_of(node.inputs[0]), run.ball(node), node.shape[-1]
    y = ENCLOSURE_RULES[ops.Normalize](node, u)
    values = _within(math.nextafter(math.sqrt(width), math.inf), y.low, y.high)

    def means(flat: Tensor) -> Tensor:
        return mean(flat.unflatten(1, (-1, width))).expand(-1, -1, width).flatten(1)

    if node.op.centered:
        x, u = run.mapped(lambda t: t - means(t), lambda t: t + means(t), width + 1, x), u - u.row_mean()
    moved = run.scaled(run.mapped(means, means, width, run.scaled(x, *values, entries)), *values, entries)
    longest, shortest = norm_up(u.magnitude), norm_down(u.least_magnitude.nan_to_num(0).clamp(max=1e100))
    least = (1 - gamma(16)) / (divided(longest.square(), width) + TINY + node.op.eps).sqrt()
    most = (1 + gamma(16)) / ((divided(shortest.square(), width) - TINY).relu() + node.op.eps).sqrt()
    least, most = (end[..., None].expand_as(u.mid) for end in (least.nan_to_num(0), most))
    return run.scaled(run.mapped(torch.sub, torch.add, 1, x, moved), least, most, entries)


def _softmax(run: _Pass, node: Node[ops.Softmax], x: _Form) -> _Form:
    """Δyᵢ = Σ g·(Δxᵢ − Δxⱼ), where g is a mean of sᵢsⱼ for the softmax s, or of sⱼ for its logarithm."""
    entries, axis = run.entries_of(node.inputs[0]), node.op.axis
    shares = ENCLOSURE_RULES[ops.Softmax](replace(node, op=replace(node.op, log=False)), run.ball(node))
    low, high = (end.relu().flatten(1) for end in _within(1.0, shares.low, shares.high))
    places = torch.arange(node.size, device=entries.device).view(node.shape)
    pairs = torch.broadcast_tensors(places[..., None], places.movedim(axis, -1).unsqueeze(axis))
    i, j = (part.reshape(1, -1).expand(len(entries), -1) for part in pairs)
    least, most = low.gather(1, j), high.gather(1, j)
    if not node.op.log:
        least, most = down(least * low.gather(1, i)), up(most * high.gather(1, i)).clamp(max=0.25)
    gaps = run.mapped(torch.sub, torch.add, 1, x[i], x[j])
    return run.summed(
        node.shape[axis], run.scaled(gaps, least * (i != j), most * (i != j), entries.gather(1, j))
    )


def _within(limit: float, least: Tensor, most: Tensor) -> activations.Interval:
    """For values that never exceed the limit in size. A NaN end says nothing."""
    return least.nan_to_num(-limit).clamp(-limit, limit), most.nan_to_num(limit).clamp(-limit, limit)


SECANT_RULES: dict[type, Callable[..., _Form]] = {
    **dict.fromkeys(ops.LINEAR, _linear),
    **dict.fromkeys(ops.PRODUCTS, _product),
    ops.Activation: _activation,
    ops.MaxPool: _max_pool,
    ops.Length: _length,
    ops.Normalize: _normalize,
    ops.Softmax: _softmax,
}


def secant_system(graph: Graph, free: Tensor, low: Tensor, high: Tensor) -> System:
    """For the ranges (B, entries) of subproblems, along the inputs with the flat indices `free`."""
    run = _Pass(graph, low, high, len(free))
    axes = low.new_zeros(len(free), graph.input.size).scatter_(1, free[:, None], 1)
    size = axes.sum(0).expand(len(low), -1)

    def rule(node: Node[Any], *forms: _Form) -> _Form:
        return rule_for(node, SECANT_RULES)(run, node, *forms)

    start = _Form(axes.expand(len(low), -1, -1), size, 0 * size)
    y, count = walk_to_output(graph, dict.fromkeys(SECANT_RULES, rule), start), run.sizes.shape[1]
    rows = [F.pad(block, (0, count - block.shape[2])) for block in (*run.blocks, y.matrix.mT)]
    widths, error = tuple(block.shape[1] for block in run.blocks), inflate(y.error.sum(1), y.error.shape[1])
    return System(
        torch.cat(rows, 1), widths, error, torch.cat([free.new_zeros(len(low), 0), *run.entries], 1)
    )
