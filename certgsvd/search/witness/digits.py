"""Chooses the precision with which a witness's slope is proved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.enclose import ENCLOSURE_RULES
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph, Node, rule_for, walk_to_output
from certgsvd.core.lipschitz.witness import enclosed_rise, slopes_down
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import divided
from certgsvd.core.rigor.wide import BITS, MOST_DIGITS

# Digits are added to know the rise to WANTED_BITS. A costly pass that gives ENOUGH_BITS is the last.
WANTED_BITS = 22
ENOUGH_BITS = 10
FLOAT64_DIGITS = 3
# A relative radius well above float64's own rounding, at which every op still acts on it linearly.
NARROW = 2.0**-40


@dataclass(frozen=True)
class Witness:
    """Two float64 CPU samples of the domain with ‖f(first) − f(second)‖ ≥ slope·‖first − second‖.

    `digits` is the precision that proves it: 0 for float64.
    """

    first: Tensor
    second: Tensor
    slope: float
    digits: int = 0

    @property
    def pair(self) -> Tensor:
        return torch.stack([self.first, self.second])


@torch.no_grad()
def proved_witness(
    graph: Graph, domain: Domain, first: Tensor, second: Tensor, enough: float = math.inf, norm: float = 2
) -> Witness:
    """The pair with its best proved slope, or the first that is `enough`: 0 outside the domain."""
    shape = graph.input.shape
    pair = torch.stack([point.to(graph.device, torch.float64).reshape(shape) for point in (first, second)])
    best = Witness(first, second, 0.0)
    domain = domain.fitted(shape, graph.device)
    if not domain.contains(pair).all():
        return best
    for digits, rise in _ever_tighter_rises(graph, domain, pair):
        if (slope := float(slopes_down(rise, pair, norm))) > best.slope:
            best = Witness(first, second, slope, digits)
        if best.slope >= enough:
            break
    return best


def _ever_tighter_rises(graph: Graph, domain: Domain, pair: Tensor) -> Iterator[tuple[int, Ball]]:
    """Digits, and a ball for the pair's rise: in float64, then with more digits for as long as that helps."""
    rise = enclosed_rise(graph, pair, 0, domain)
    yield 0, rise
    # A wide ball's midpoint is no estimate of the rise, but a plain evaluation is.
    size, width = evaluate(graph, pair).diff(dim=0).abs().amax(), math.inf
    precision, more = FLOAT64_DIGITS, _missing_digits(rise, size)
    if more and not rise.least_magnitude.any():
        more = max(more, _digits_against(_unsaturated_bits(graph, pair[:1]), size))
    while more and precision < MOST_DIGITS:
        precision = min(precision + more, MOST_DIGITS)
        try:
            rise = enclosed_rise(graph, pair, precision, domain)
        except OverflowError:
            # Too few digits can cause it: a root's argument must be known to be positive.
            more = precision
            continue
        yield precision, rise
        enough = rise.rad.amax() * 2**ENOUGH_BITS <= rise.mid.abs().amax()
        if enough or not rise.rad.amax() < width / 2:
            return
        width, more = float(rise.rad.amax()), _missing_digits(rise, size)


def _missing_digits(rise: Ball, size: Tensor) -> int:
    """How many more digits would tell the rise, whose largest entry is about that size, to WANTED_BITS."""
    size = torch.where(rise.least_magnitude.any(), rise.mid.abs().amax(), size.minimum(rise.magnitude.amax()))
    return _digits_against(rise.rad.amax().log2(), size)


def _digits_against(radius_bits: Tensor, size: Tensor) -> int:
    digits = divided(WANTED_BITS + radius_bits - size.log2(), BITS)
    return math.ceil(digits.nan_to_num(MOST_DIGITS).clamp(0, MOST_DIGITS))


def _unsaturated_bits(graph: Graph, point: Tensor) -> Tensor:
    """An estimate of log₂ of the output's float64 radius, if no LayerNorm or sigmoid capped it on the way.

    A capped radius hides how many digits a deep net needs, and each guess at that is a costly pass.
    """
    cuts, removed = set(graph.cuts), []

    def narrowed(node: Node[Any], *inputs: Ball) -> Ball:
        ball = rule_for(node, ENCLOSURE_RULES)(node, *inputs)
        if node.index not in cuts:
            return ball
        excess = (ball.rad.amax() / (NARROW * ball.mid.abs().amax())).nan_to_num(1, 1).clamp(min=1)
        removed.append(excess.log2())
        return Ball(ball.mid, ball.rad / excess)

    output = walk_to_output(graph, dict.fromkeys(ENCLOSURE_RULES, narrowed), Ball.exact(point))
    return sum(removed, output.rad.amax().log2())
