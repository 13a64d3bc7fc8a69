import math

import pytest
import torch

from certgsvd.search.radii.bisection import PATIENCE, TOLERANCE, largest_radii


def trials_of(share):
    """The radii that one sample is tried at."""
    tried, one = [], torch.ones(1, dtype=torch.float64)

    def used(samples, radii):
        tried.append(float(radii))
        return share(radii)

    largest_radii(used, one, 0 * one, math.inf * one)
    return tried


@pytest.mark.parametrize("root", [1e-20, 1e-3, 50.0])
def test_the_root_is_found_even_below_a_plateau(root):
    tried = trials_of(lambda radii: (radii / root).clamp(max=1e4))
    assert root / TOLERANCE**2 < max(radius for radius in tried if radius < root)


@pytest.mark.parametrize("share", [2.0, math.inf, math.nan])
def test_a_sample_that_fails_even_at_its_centre_is_given_up(share):
    assert len(trials_of(lambda radii: radii + share)) == PATIENCE + 1
