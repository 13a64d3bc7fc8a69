"""Properties that are built without a file."""

import itertools
import math
import re

import numpy as np
import pytest
import torch

from certgsvd import Domain, InputError, Property
from tests.frontends.properties.oracle import model

NET, BOX = model((2,), 3), Domain(0, 1)
A, B = torch.tensor([[1.0, -2, 0], [0.5, 0, 1]]), torch.tensor([1.0, 0])
POINTS = torch.tensor(list(itertools.product([0.0, 1], [0, 2], *[[-1, 0, 1]] * 3)))


@pytest.mark.parametrize(
    "condition",
    [
        lambda x, y: (A @ y <= B).all(),
        lambda x, y: (B.clone() < y @ A.T - x).any(),
        lambda x, y: (y[0] == 1) | ~(y[-1] != x.sum()),
        lambda x, y: ((y[:2] > 0) & (y[2] / 2 >= 1 - x * B)).any(),
        lambda x, y: (y[[0, 2]] >= B - y[torch.tensor(1)]).all(),
        lambda x, y: sum(y) + A[0] @ y > B[0] * -x[0],
    ],
)
def test_a_condition_means_what_it_does_on_tensors(condition):
    safe, unsafe = Property.of(NET, BOX, safe=condition), Property.of(NET, BOX, unsafe=condition)
    for x, y in (point.split([2, 3]) for point in POINTS):
        inside, holds = bool(x[1] <= 1), bool(condition(x, y))
        assert (safe.violated_by(x, y), unsafe.violated_by(x, y)) == (inside and not holds, inside and holds)


def test_arrays_and_lists_are_numbers_too():
    for kind in (torch.Tensor.numpy, torch.Tensor.tolist):
        claim = Property.of(NET, BOX, unsafe=lambda x, y, kind=kind: (kind(B) >= kind(A) @ y).all())
        assert claim.clauses.outputs[0].equal(A.double()) and claim.clauses.limits[0].equal(B.double())
    claim = Property.of(NET, BOX, unsafe=lambda x, y: np.float32(0.1) >= y[np.int64(0)])
    assert claim.clauses.limits.item() == float(np.float32(0.1))


def test_a_label_wins_strictly_in_each_box():
    claim = Property.of(NET, [Domain([0, 0], [0.1, 0]), Domain(1, 2)], label=torch.tensor(1), name="one")
    assert (claim.name, claim.high.tolist(), len(claim.clauses)) == ("one", [[0.1, 0], [2, 2]], 4)
    for x, y in (point.split([2, 3]) for point in POINTS):
        assert claim.violated_by(x, y) == bool(x[1] == 2 * x[0] and y[1] <= max(y[0], y[2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one of"),
        ({"label": 0, "safe": lambda x, y: y[0] > 0}, "one of"),
        ({"label": -1}, "from 0 to 2"),
        ({"label": 0.5}, "a whole number"),
        ({"label": 0, "network": model((2,), 1)}, "threshold"),
        ({"label": 0, "box": Domain()}, "needs a box"),
        ({"label": 0, "box": []}, "needs a box"),
        ({"label": 0, "box": Domain(0, 1, [0, 0], 1)}, "no ball"),
        ({"label": 0, "box": Domain(1, 0)}, "empty"),
        ({"safe": "y[0] > 0"}, "must be a function"),
        ({"safe": lambda y: y[0] > 0}, "a function of x and y"),
        ({"safe": lambda x, y: True}, "a function of x and y"),
        ({"safe": lambda x, y: y <= 1}, ".all() or .any()"),
        ({"safe": lambda x, y: 0 < y[0] < 1}, "no truth value"),
        ({"safe": lambda x, y: y[0] > 0 and y[1] > 0}, "no truth value"),
        ({"safe": lambda x, y: max(y) < 1}, "no truth value"),
        ({"safe": lambda x, y: y[0] and y[1] > 0}, "no truth value"),
        ({"safe": lambda x, y: (y[0] > 0) & y[1] > 0}, "parentheses"),
        ({"safe": lambda x, y: y[3] > 0}, "3 entries"),
        ({"safe": lambda x, y: (y[3:] > 0).all()}, "chooses none"),
        ({"safe": lambda x, y: (y > x).all()}, "3 and 2 entries"),
        ({"safe": lambda x, y: (A.T @ y > 0).all()}, "cannot multiply"),
        ({"safe": lambda x, y: (y > A).all()}, "a number or a vector"),
        ({"safe": lambda x, y: y[0] * y[1] > 0}, "not linear"),
        ({"safe": lambda x, y: y[0] / 0 > 0}, "divides by 0"),
        ({"safe": lambda x, y: y[0] < math.inf}, "finite"),
        ({"safe": lambda x, y: y[0] < math.nan}, "finite"),
        ({"safe": lambda x, y: (y[0] > 0) | (y[0] <= 0)}, "say nothing"),
        ({"safe": lambda x, y: x[0] < 0.5}, "no condition on the outputs"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Property.of(**{"network": NET, "box": BOX} | arguments)
