"""Oracles for ellipsoids, and multipliers that need no search."""

import torch

from certgsvd.core.ellipsoids.check import check_section
from certgsvd.core.ellipsoids.relaxation import Section
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.core.options import silent
from certgsvd.core.rigor.ball import Ball
from certgsvd.options import Effort, Method
from certgsvd.search.ellipsoids.ascent import Ascent
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.ellipsoids.prover import checked
from tests.random_graphs import random_points


def whole(graph, handover=0):
    return Section(0, handover, graph.output.index)


def proved(graph, ranges=None, effort="fast"):
    """The proof and the notes that `lipschitz` reports, without its search for a witness."""
    ranges = ranges or {}
    return upper_bound(
        graph, block_bounds(graph, ranges), ranges, Method.ELLIPSOID, Effort(effort), 0, silent
    )


def block_bound(graph):
    return compose(block_bounds(graph, {}))[graph.output.index]


def searched(relaxation, steps=30):
    """The ellipsoid for multipliers from the search."""
    ascent = Ascent(relaxation.graph, 6, torch.float64, 0)
    for _ in range(steps):
        ascent.step()
    found = ascent.multipliers()
    return checked(relaxation, found, ascent.excess(found, 48, 1e-6), ascent.gain, silent).ellipsoid


def climbed(relaxation):
    """The ellipsoid for random multipliers, each doubled until it is accepted, and those multipliers."""
    used = {}

    def ladder(sector):
        used[sector.key] = (1 + torch.rand(sector.groups, dtype=torch.float64)) / 16
        while used[sector.key].isfinite().all():
            yield used[sector.key]
            used[sector.key] = 2 * used[sector.key]

    return check_section(relaxation, ladder), used


def matrix_of(ellipsoid):
    generators = float(ellipsoid.scale) * ellipsoid.generators.mid
    return generators @ generators.T


def assert_close(first, second):
    assert (first - second).abs().max() <= 1e-4 * second.abs().max() + 1e-12


def slopes_in(network, domain, count=12):
    """Balls around secant slopes (count, outputs), and Jacobians (count, outputs, inputs)."""
    x, other = random_points(domain, network.input_shape, 2 * count).chunk(2)
    ends = [enclose(network.graph, Ball.exact(points)) for points in (x, other)]
    lengths = (x - other).flatten(1).norm(dim=1, keepdim=True).clamp(min=1e-300)
    secants = (ends[0] - ends[1]).rearranged(lambda t: t.reshape(count, -1) / lengths)
    jacobians = torch.autograd.functional.jacobian(lambda points: network(points).sum(0), x, vectorize=True)
    return secants, jacobians.flatten(2).transpose(0, 1)


def assert_within(readouts, constants, secants, jacobians):
    """No readout (a row) is steeper than its constant."""
    assert (((secants.mid @ readouts.T).abs() - secants.rad @ readouts.abs().T) <= constants).all()
    assert ((readouts @ jacobians).norm(dim=2) <= constants).all()


def assert_holds(ellipsoid, secants, jacobians):
    """Along its own axes, and where each secant and Jacobian comes nearest to its surface."""
    scale = float(ellipsoid.scale)
    assert (torch.linalg.matrix_norm(jacobians, 2) <= float(ellipsoid.radius)).all()
    assert (secants.least_magnitude.norm(dim=1) <= float(ellipsoid.radius)).all()
    if ellipsoid.generators is not None:
        mid, rad = ellipsoid.generators.mid, ellipsoid.generators.rad
        inverse = torch.linalg.pinv(mid, rtol=1e-7)
        nearest = torch.linalg.svd(inverse @ jacobians).U[..., 0]
        readouts = torch.cat(
            [torch.linalg.svd(mid).U.T, nearest @ inverse, secants.mid @ inverse.T @ inverse]
        )
        constants = scale * ((readouts @ mid).abs() + readouts.abs() @ rad).norm(dim=1)
        assert_within(readouts, constants, secants, jacobians)
