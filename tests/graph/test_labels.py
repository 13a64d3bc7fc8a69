import numpy as np
import pytest
import torch

from certgsvd.core.errors import InputError
from certgsvd.frontends.labels import as_labels


@pytest.mark.parametrize(
    "values",
    [
        [2, 0, 1],
        [2.0, 0.0, 1.0],
        np.array([[2], [0], [1]], dtype=np.uint8),
        torch.eye(3)[[2, 0, 1]],
        np.eye(3, dtype=bool)[[2, 0, 1]],
    ],
)
@pytest.mark.parametrize("classes", [3, None])
def test_every_form_gives_class_numbers(values, classes):
    labels = as_labels(values, 3, classes)
    assert labels.dtype == torch.int64 and labels.tolist() == [2, 0, 1]


def test_one_logit_has_two_classes():
    assert as_labels([[1], [0]], 2, 1).tolist() == as_labels([[0, 1], [1, 0]], 2, 1).tolist() == [1, 0]
    assert as_labels(1, 1, 1).tolist() == [1]
    with pytest.raises(InputError, match="from 0 to 1"):
        as_labels([2], 1, 1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0], "2 samples but 1 labels"),
        ([0, 3], "sample 1 has the label 3,.*from 0 to 2"),
        ([-1, 1], "label -1,"),
        ([0, 0.5], "label 0.5"),
        ([0, float("nan")], "label nan"),
        (["cat", "dog"], "class numbers"),
        ([[1, 0], [0, 1]], "2 columns.*3 classes"),
        ([[1, 0, 0], [1, 1, 0]], "sample 1 .* not one-hot"),
        ([[0.8, 0.1, 0.1], [1, 0, 0]], "sample 0 .* not one-hot"),
        (torch.zeros(2, 3, 3), "shape"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(InputError, match=message):
        as_labels(values, 2, 3)
