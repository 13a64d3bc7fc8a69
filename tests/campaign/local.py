"""Claims on narrower domains than a case's own."""

from dataclasses import replace

import torch

import certgsvd
from tests.campaign import slopes

MOST_GSVD_OUTPUTS = 16


def pinned(s):
    """A box that pins most inputs, or few."""
    case, middle = s.case, s.case.points(3)[-1]
    free = torch.tensor(case.rng.random(len(middle)) < case.pick(0.05, 0.3, 0.9))
    free[case.rng.integers(len(middle))] = True
    reach = free.double() * case.pick(1, 1e-2)
    _hold(
        s,
        "with pinned inputs",
        replace(case, low=middle - reach, high=middle + reach, center=None, within=None),
    )
    return []


def near_a_point(s):
    """A ball so small that sectors are centred at their Jacobians."""
    case = s.case
    ball = replace(case, low=None, high=None, center=case.points(3)[-1], within=case.pick(3e-2, 1e-3, 1e-6))
    _hold(s, "near a point", ball)
    return []


def _hold(s, name, case):
    options = {"domain": case.domain, "effort": "fast"}
    if s.network.output_size <= MOST_GSVD_OUTPUTS and case.pick(True, False):
        result = certgsvd.gsvd(
            s.network, construction=case.pick("ellipsoid", "ellipsoid", "gains"), witnesses=False, **options
        )
        claims = slopes.decomposition(f"GSVD {name}", result)
    else:
        result = certgsvd.lipschitz(
            s.network, method=case.pick("ellipsoid", "ellipsoid", "blocks"), **options
        )
        claims = slopes.bounded(f"bound {name}", result.upper) + slopes.constants(result.proof.ellipsoid)
        slopes.hold_witness(case, result.witness)
    slopes.hold(case, claims)
    s.verify(result)
