"""The tests that test_runner.py gives to the runner. Some fail whatever the mutant."""

import pytest
import torch

from certgsvd.core.rigor.rounding import divided, gamma

RAN = []


def test_fails_on_the_true_source_too():
    assert divided(torch.ones(()), 2) == 1


@pytest.mark.parametrize("case", range(2))
def test_fails_only_after_another(case):
    RAN.append(case)
    assert len(RAN) == 1


def test_a_half():
    assert divided(torch.ones(()), 2) == 0.5


def test_a_rounding():
    assert gamma(1) >= 2.0**-53
