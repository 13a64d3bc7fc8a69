"""Every lowering against torch itself, in float64. Export is slow, so each test packs many ops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from certgsvd.core.graph import ops
from certgsvd.frontends.load import load
from certgsvd.frontends.pytorch.modules import trace


class Branches(nn.Module):
    """Runs each layer or function on its own copy of the input, and joins the results."""

    def __init__(self, branches):
        super().__init__()
        self.branches = branches
        self.layers = nn.ModuleList(branch for branch in branches if isinstance(branch, nn.Module))
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.is_floating_point() and tensor.ndim == 1:
                nn.init.uniform_(tensor, 0.5, 2)

    def each(self, x):
        return [branch(x.clone()).reshape(x.shape[0], -1) for branch in self.branches]

    def forward(self, x):
        return torch.cat(self.each(x), 1)


def assert_same_function(network, module, tolerance=1e-12):
    x = 3 * torch.randn(5, *network.input_shape, dtype=torch.float64)
    expected = copy.deepcopy(module).double().each(x)
    actual = network(x).split([part.shape[1] for part in expected], 1)
    for number, (ours, torchs) in enumerate(zip(actual, expected, strict=True)):
        assert torch.allclose(ours, torchs, rtol=tolerance, atol=tolerance), f"branch {number}"


def check(branches, *shape):
    module = Branches(branches).double().eval()
    network = trace(module, torch.zeros(3, *shape))
    assert network.input_shape == shape
    assert_same_function(network, module)
    return network


def spatial_layers(rank):
    def layer(name):
        return getattr(nn, f"{name}{rank}d")

    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    return [
        *(layer("Conv")(4, 2, 3, padding=1, padding_mode=m) for m in ("reflect", "replicate", "circular")),
        layer("Conv")(4, 6, 2, stride=2, padding=2, dilation=3, groups=2, bias=False),
        layer("Conv")(4, 2, 4, padding="same"),
        layer("Conv")(4, 2, 2, padding="valid"),
        layer("ConvTranspose")(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=2),
        layer("ConvTranspose")(4, 1, 2, stride=3, output_padding=2),
        layer("MaxPool")(3, 2, 1),
        layer("MaxPool")(2, dilation=2, ceil_mode=True),
        layer("AvgPool")(3, 2, 1, ceil_mode=True),
        layer("AvgPool")(3, 2, 1, ceil_mode=True, count_include_pad=False),
        layer("AdaptiveAvgPool")(4),
        layer("AdaptiveAvgPool")(1),
        layer("AdaptiveMaxPool")(4),
        layer("BatchNorm")(4),
        layer("InstanceNorm")(4, affine=True),
        layer("InstanceNorm")(4, track_running_stats=True),
        layer("Dropout")(),
        layer("ConstantPad")((2, -1), 0.3),
        layer("ReflectionPad")((1, 2) * rank),
        nn.Upsample(scale_factor=2),
        nn.Upsample(size=4, mode="nearest-exact"),
        nn.Upsample(scale_factor=1.5, mode=linear),
        nn.Upsample(size=8, mode=linear, align_corners=True),
        nn.Upsample(size=3, mode=linear),
    ]


@pytest.mark.parametrize("space", [(7,), (6, 7), (5, 6, 5)])
def test_spatial_layers(space):
    assert check(spatial_layers(len(space)), 4, *space).graph.assumptions == ()


def test_activations_and_norms():
    limit = torch.randn(6).double()
    plain = "ReLU LeakyReLU PReLU ReLU6 ELU SELU GELU SiLU Mish Hardswish Hardsigmoid Tanh Sigmoid LogSigmoid"
    check(
        [
            *(getattr(nn, name)() for name in plain.split()),
            *(
                nn.PReLU(4),
                nn.RReLU(),
                nn.Hardtanh(-0.3, 2),
                nn.ELU(0.4, inplace=True),
                nn.CELU(0.7),
                nn.GELU("tanh"),
            ),
            *(nn.Softplus(2, 60), nn.Softmax(1), nn.LogSoftmax(-1), nn.AlphaDropout(), torch.abs),
            *(nn.LayerNorm(6), nn.LayerNorm((5, 6), bias=False), nn.GroupNorm(2, 4)),
            *(nn.RMSNorm(6), nn.RMSNorm((5, 6), eps=0.1, elementwise_affine=False)),
            lambda x: x.clamp(min=0.1) + x.clamp_max(2) + x.clip(-1, 1) + F.relu6(x),
            lambda x: torch.maximum(limit, x) + 2 * torch.min(x, limit),
            lambda x: x.amax((1, 3)),
            lambda x: x.max(2, keepdim=True).values,
        ],
        *(4, 5, 6),
    )


def test_arithmetic():
    matrix, vector = torch.randn(6, 6).double(), torch.randn(6).double()
    check(
        [
            nn.Linear(6, 2),
            lambda x: x + x,
            lambda x: torch.sub(x, x.tanh(), alpha=3) - vector,
            lambda x: (1 - x) * 0.7 + (vector - x) / vector,
            lambda x: torch.add(vector, -x, alpha=2) + x[:, :1],
            lambda x: x @ matrix[:, :2],
            lambda x: matrix[:3, :5] @ x,
            lambda x: x @ vector,
            lambda x: vector[:5] @ x,
            lambda x: F.linear(x, vector),
            lambda x: torch.addmm(vector, x[:, 0, 0], matrix, beta=0.5, alpha=2),
            lambda x: x.mean((1, -1)),
            lambda x: x.sum(2, keepdim=True),
            lambda x: x * (vector > 0),
            lambda x: F.avg_pool2d(x, 2, divisor_override=3),
            lambda x: F.max_pool2d(x[:, 0], (2, 3), (1, 2)),
            lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
            lambda x: F.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear"),
            lambda x: F.interpolate(x, scale_factor=(1.1, 2), mode="bilinear"),
            lambda x: F.interpolate(x, scale_factor=1.7),
        ],
        *(4, 5, 6),
    )


def relu_on_a_view(x):
    x[:, :2].relu_()
    return x


def writes_through_views(x):
    before = x.tanh()
    x.flatten(2).transpose(1, 2)[:, 3].mul_(2)
    x[:, 1] = 0.5
    x[:, 2, ::2] += before[:, 0, ::2]
    filled = torch.zeros_like(x)
    filled[..., 1:] = x[..., :-1]
    return filled + x + before


def without_grad(x):
    with torch.no_grad():
        return x.tanh()


def test_movement():
    mask = torch.rand(4, 6) > 0.5
    check(
        [
            *(nn.Flatten(), nn.Unflatten(1, (2, 2)), nn.PixelShuffle(2), nn.PixelUnshuffle(2)),
            *(nn.ChannelShuffle(2), nn.Unfold(2, padding=1), nn.Identity()),
            *(relu_on_a_view, writes_through_views, without_grad),
            lambda x: torch.cat([x, x], 1),
            lambda x: torch.cat([torch.ones_like(x[:, :1]), x], dim=1),
            lambda x: torch.stack(x.chunk(2, 1)[::-1], -1),
            lambda x: x.split([1, 5], -1)[1].unbind(1)[2],
            lambda x: x.tensor_split(3, -1)[1].narrow(1, 1, 2),
            lambda x: x[:, 1, 1::2, None, -4:].squeeze(2),
            lambda x: x[:, [2, 0, 2]],
            lambda x: x.permute(0, 3, 1, 2).flip(1, 2).roll((1, -2), (1, 3)).contiguous().view_as(x),
            lambda x: x.movedim(1, -1).mT.swapaxes(1, 2),
            lambda x: x[:, :1].expand(-1, 3, -1, -1).repeat(1, 1, 2, 1).repeat_interleave(2, 1),
            lambda x: x[:, :1].expand_as(x).detach().type_as(x).to(x.device),
            lambda x: torch.where(mask, x, x.tanh()).masked_fill(~mask.flip(0), 0.1),
            lambda x: torch.where(mask, x, 0.0),
            lambda x: F.pad(x, (1, 2, 0, 3), value=-1.5),
            lambda x: F.pad(x, (-2, 4, 1, 0), mode="reflect"),
            lambda x: F.pad(x, (2, 1, 0, 3), mode="circular"),
        ],
        *(4, 4, 6),
    )


def test_relu_on_a_view_reaches_its_base():
    network = trace(Branches([relu_on_a_view]), torch.zeros(1, 3))
    assert network(-torch.ones(1, 3)).tolist() == [[0, 0, -1]]


def test_circular_padding_becomes_part_of_the_convolution():
    network = trace(nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular"), torch.zeros(1, 1, 4, 4))
    assert network.graph.output.op.circular
    assert not any(isinstance(node.op, ops.Gather) for node in network.graph.nodes)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights_are_folded_with_an_assumption():
    module = nn.Sequential(
        parametrizations.spectral_norm(nn.Linear(3, 3)),
        parametrizations.weight_norm(nn.Linear(3, 3)),
        parametrizations.orthogonal(nn.Linear(3, 3)),
        nn.utils.weight_norm(nn.Linear(3, 3)),
        prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5),
        nn.Linear(3, 3),
        nn.Softplus(),
    ).eval()
    network, x = trace(module, torch.zeros(1, 3)), torch.randn(4, 3)
    assert torch.allclose(network(x).float(), module(x), atol=1e-5)
    subjects = {sentence.split()[0].split(".")[0].rstrip(":") for sentence in network.graph.assumptions}
    assert subjects == {"0", "1", "2", "3", "4", "Softplus"}


def test_a_program_decomposed_to_core_ops(tmp_path):
    module = Branches(
        [
            *(nn.Conv2d(4, 2, 3, padding=1, padding_mode=mode) for mode in ("zeros", "reflect", "circular")),
            *(nn.ConvTranspose2d(4, 2, 3, 2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3), nn.BatchNorm2d(4)),
            *(nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.Linear(6, 2), nn.Softmax(1), nn.LogSoftmax(1)),
            nn.Dropout(),
        ]
    ).eval()
    program = torch.export.export(module, (torch.zeros(1, 4, 5, 6),)).run_decompositions()
    torch.export.save(program, tmp_path / "core.pt2")
    assert_same_function(load(tmp_path / "core.pt2", trust_pickle=True), module)
