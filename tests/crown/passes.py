"""The checking pass and its searches, with the default choice of what to refine."""

import math
from unittest import mock

from certgsvd.core.crown import propagation
from certgsvd.core.crown.propagation import Problem
from certgsvd.search.crown import refining, slopes
from certgsvd.search.crown.domains import find_ranges


def refiner_of(graph, work=math.inf, lookback=None):
    return refining.with_lookback(
        graph, refining.affordable_lookback(graph) if lookback is None else lookback, work
    )


def margin_bounds(graph, region, specs, arithmetic, slopes=None, balls=None, **choices):
    problem = Problem(graph, region, arithmetic, balls or {})
    return propagation.margin_bounds(problem, specs, refiner_of(graph, **choices), slopes)


def node_ranges(graph, region, arithmetic, **choices):
    return propagation.node_ranges(Problem(graph, region, arithmetic), refiner_of(graph, **choices))


def state_of(graph, region, arithmetic="real", work=0, entries=64):
    return propagation.propagate(
        Problem(graph, region, arithmetic), slice(None), refiner_of(graph, work), {}, entries
    )


def optimise_slopes(graph, region, specs, arithmetic, balls=None, **options):
    problem = Problem(graph, region, arithmetic, balls or {})
    return slopes.optimise_slopes(problem, specs, refiner_of(graph), **options)[0]


def slope_shapes(graph, margins, norm):
    return slopes.slope_shapes(graph, margins, norm, refiner_of(graph))


def ranges_on(graph, domain):
    return find_ranges(graph, domain)[0]


def looking_back(lookback):
    """A context in which every graph counts as deep."""
    return mock.patch.multiple(refining, FULL_DEPTH=0, LEAST_LOOKBACK=lookback)
