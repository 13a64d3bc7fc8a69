"""A lower bound on the Lipschitz constant: the proved slope between two inputs (lemma `witness-slope`).

The *rise* of a pair is f(first) − f(second), and its *slope* is ‖rise‖/‖first − second‖. A short pair's
rise cancels in float64, so it can be enclosed with more *digits*, of 20 bits each (`rigor.wide`).
"""

import sys
from typing import TypeVar

import torch
from torch import Tensor

from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.graph.enclose_wide import enclose_wide
from certgsvd.core.graph.graph import Graph
from certgsvd.core.rigor.ball import Ball
from certgsvd.core.rigor.rounding import down, gamma, inflate, norm_down, norm_up
from certgsvd.core.rigor.wide import Wide

Enclosure = TypeVar("Enclosure", Ball, Wide)


@torch.no_grad()
def proved_slope(
    graph: Graph, domain: Domain, first: Tensor, second: Tensor, digits: int, norm: float = 2
) -> float:
    """A finite number at or below ‖f(first) − f(second)‖/‖first − second‖, in the norm 1, 2 or ∞.

    It is 0 unless both samples are proved to lie in the domain, and the rise is enclosed without overflow.
    """
    shape = graph.input.shape
    pair = torch.stack([point.to(graph.device, torch.float64).reshape(shape) for point in (first, second)])
    domain = domain.fitted(shape, graph.device)
    if not domain.contains(pair).all():
        return 0.0
    try:
        return float(slopes_down(enclosed_rise(graph, pair, digits, domain), pair, norm))
    except OverflowError:
        return 0.0


def enclosed_rise(graph: Graph, pairs: Tensor, digits: int = 0, domain: Domain = EVERYWHERE) -> Ball:
    """Each pair's rise, as (count, outputs). `pairs` (2·count, *shape) is the firsts, then the seconds.

    It holds whichever numbers the `pinned` entries of the fitted domain stand for.
    """
    points = domain.enclosure(pairs)
    if digits:
        return _differences(enclose_wide(graph, pairs if domain.pinned is None else points, digits)).ball()
    return _differences(enclose(graph, points))


def slopes_down(rise: Ball, pairs: Tensor, norm: float = 2) -> Tensor:
    """For each pair, a lower bound on the norm of its rise over its length: 0 after an overflow."""
    run = _length_up(_differences(Ball.exact(pairs.reshape(len(pairs), -1))).magnitude, norm)
    known = (rise.mid.isfinite() & rise.rad.isfinite()).all(1) & run.isfinite()
    slopes = down(_length_down(rise.least_magnitude, norm) / run).clamp(0, sys.float_info.max)
    return torch.where(known, slopes, 0.0)


def _length_up(sizes: Tensor, norm: float) -> Tensor:
    if norm == 1:
        return inflate(sizes.sum(1), sizes.shape[1])
    return norm_up(sizes) if norm == 2 else sizes.amax(1)


def _length_down(sizes: Tensor, norm: float) -> Tensor:
    if norm == 1:
        return sizes.sum(1).clamp(max=sys.float_info.max) * (1 - gamma(sizes.shape[1] + 4))
    return norm_down(sizes) if norm == 2 else sizes.amax(1)


def _differences(values: Enclosure) -> Enclosure:
    half = len(values.rad) // 2
    return values.rearranged(lambda t: t[:half]) - values.rearranged(lambda t: t[half:])
