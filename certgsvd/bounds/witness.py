"""The proved slope between two inputs: a lower bound on the Lipschitz constant (lemma `witness-slope`)."""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.graph.domain import Domain
from certgsvd.graph.enclose import enclose
from certgsvd.graph.graph import Graph
from certgsvd.rigor.ball import Ball
from certgsvd.rigor.rounding import down, norm_down, norm_up


@dataclass(frozen=True)
class Witness:
    """Two float64 CPU samples of the domain with ‖f(first) − f(second)‖ ≥ slope·‖first − second‖."""

    first: Tensor
    second: Tensor
    slope: float


@torch.no_grad()
def proved_slope(graph: Graph, domain: Domain, first: Tensor, second: Tensor) -> float:
    """A finite number at or below ‖f(first) − f(second)‖/‖first − second‖.

    It is 0 unless both samples are proved to lie in the domain.
    """
    shape = graph.input.shape
    pair = torch.stack([point.to(graph.device, torch.float64).reshape(shape) for point in (first, second)])
    if not domain.fitted(shape, graph.device).contains(pair).all():
        return 0.0
    return float(slopes_down(enclosed_rise(graph, pair), pair))


def enclosed_rise(graph: Graph, pairs: Tensor) -> Ball:
    """A float64 ball for each f(first) − f(second). `pairs` holds all the firsts, then all the seconds."""
    return _differences(enclose(graph, Ball.exact(pairs)))


def slopes_down(rise: Ball, pairs: Tensor) -> Tensor:
    """For each pair, a lower bound on the norm of its rise over its length: 0 after an overflow."""
    run = norm_up(_differences(Ball.exact(pairs.reshape(len(pairs), -1))).magnitude)
    known = (rise.mid.isfinite() & rise.rad.isfinite()).all(1) & run.isfinite()
    slopes = down(norm_down(rise.least_magnitude) / run).clamp(0, sys.float_info.max)
    return torch.where(known, slopes, 0.0)


def _differences(values: Ball) -> Ball:
    half = len(values.mid) // 2
    return values.rearranged(lambda t: t[:half]) - values.rearranged(lambda t: t[half:])
