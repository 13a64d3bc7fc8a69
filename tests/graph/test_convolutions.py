"""The convolutions that CUDA runs, against torch's own, on whole numbers where both are exact."""

import pytest
import torch

from certgsvd.core.graph import convolutions
from certgsvd.core.graph.ops import Conv

# The weight's shape, then stride, dilation, padding, groups and the image's size.
LAYOUTS = [
    ((3, 2, 3), (1,), (1,), (1,), 1, (5,)),
    ((4, 1, 2), (3,), (2,), (0,), 4, (10,)),
    ((2, 3, 1, 1), (2, 1), (1, 1), (0, 0), 1, (4, 3)),
    ((6, 2, 3, 2), (2, 3), (1, 2), (2, 1), 2, (7, 8)),
    ((2, 2, 4, 4), (4, 4), (1, 1), (0, 0), 1, (4, 4)),
    ((3, 1, 2, 3, 1), (1, 2, 2), (2, 1, 3), (1, 0, 2), 3, (4, 6, 3)),
]


def whole_numbers(*shape):
    return torch.randint(-99, 100, shape).double()


def with_gradient(function, op, images, *padding):
    images = images.clone().requires_grad_()
    value = function(op, images, *padding)
    weights = torch.arange(value.numel(), dtype=value.dtype).view(value.shape)
    return value, torch.autograd.grad(value, images, weights)[0]


@pytest.mark.parametrize("entries", [convolutions.PATCH_ENTRIES, 150])
@pytest.mark.parametrize(("weight", "stride", "dilation", "padding", "groups", "size"), LAYOUTS)
def test_patches_give_torch_s_values_and_gradients(
    weight, stride, dilation, padding, groups, size, entries, monkeypatch
):
    monkeypatch.setattr(convolutions, "PATCH_ENTRIES", entries)
    op = Conv(whole_numbers(*weight), None, stride, dilation, padding, groups)
    x = whole_numbers(5, groups * weight[1], *size)
    y = convolutions.correlate(op, x, padding)
    for ours, torch_s, arguments in (
        (convolutions.correlate_by_patches, convolutions.correlate, (op, x, padding)),
        (convolutions.spread_by_patches, convolutions.spread, (op, y)),
    ):
        found = with_gradient(ours, *arguments)
        assert found[0].is_contiguous()
        assert all(map(torch.equal, found, with_gradient(torch_s, *arguments)))
