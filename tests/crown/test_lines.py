import pytest
import torch

from certgsvd.core.crown.lines import lines_of
from certgsvd.core.graph.activations import activate
from certgsvd.core.graph.ops import Activation
from tests.crown.zoo import PARAMETERS
from tests.nets import GLOBAL_CURVES


def curve(kind):
    return Activation(kind, tuple(torch.tensor([p], dtype=torch.float64) for p in PARAMETERS.get(kind, ())))


def sampled(low, high):
    return torch.lerp(low, high, torch.linspace(0, 1, 401).double()[:, None]).clamp(low, high)


@pytest.mark.parametrize("kind", GLOBAL_CURVES)
def test_every_line_stays_on_its_side(kind):
    middle, width = torch.randn(2, 600).double() * 10 ** torch.empty(2, 600).uniform_(-3, 2).double()
    width[:50], width[50:100] = 0, 1e-14
    low, high = middle - width.abs(), middle + width.abs()
    lines, z = lines_of(curve(kind), low, high, tunable=True), sampled(low, high)
    sides = [(True, lines.lower), (False, lines.upper), *((tilt.lower, tilt.line) for tilt in lines.tilts)]
    for lower, line in sides:
        gap = activate(curve(kind), z) - line.slope * z
        # The pass itself allows for the last roundings of a ReLU's chord.
        allowance = 2.0**-50 * (low.abs() + high.abs()) * (kind == "relu" and not lower)
        assert (gap >= line.offset).all() if lower else (gap <= line.offset + allowance).all()


@pytest.mark.parametrize("kind", GLOBAL_CURVES)
def test_the_lines_enclose_nearly_the_least_area(kind):
    low, high = (2 * torch.randn(2, 40).double()).sort(0).values
    lines, z, middle = lines_of(curve(kind), low, high), sampled(low, high), (low + high) / 2
    values = activate(curve(kind), z)
    # The hull at the middle, from all chords across it.
    share = (middle - z[:200, None]) / (z[201:] - z[:200, None])
    chords = torch.lerp(values[:200, None], values[201:], share).flatten(0, 1)
    best = chords.amax(0) - chords.amin(0)
    found = (lines.upper.slope - lines.lower.slope) * middle + lines.upper.offset - lines.lower.offset
    assert (found <= 1.06 * best + 1e-9).all() and found.sum() <= 1.02 * best.sum()
