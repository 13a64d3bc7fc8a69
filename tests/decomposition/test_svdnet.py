import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import certgsvd
from certgsvd import InputError, SVDNet

STORED = Path(__file__).resolve().parents[1] / "fixtures" / "svdnet-1" / "learned.safetensors"
both_forms = pytest.mark.parametrize("exact", [False, True])


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.1), nn.ReLU())


def blobs(count=240):
    y = torch.arange(count) % 3
    return 3 * torch.eye(3, 5)[y] + 0.3 * torch.randn(count, 5), y


@both_forms
@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1.0, 1e25])
def test_the_norm_is_kept_at_any_scale(exact, scale):
    x = scale * torch.randn(20, 1, 4, 4)
    code = SVDNet(convolutional(), (1, 4, 4), 3, exact=exact).eval().encode(x).detach().double()
    assert np.allclose(code.norm(dim=1), x.double().flatten(1).norm(dim=1), rtol=1e-6, atol=0)


@both_forms
def test_zero_and_a_dead_encoder_give_no_nan(exact):
    net = SVDNet((4,), (3,), 2, exact=exact)
    for weight in net.encoder.parameters():
        nn.init.zeros_(weight)
    x = torch.tensor([[0.0, 0, 0], [1, 2, 2]], requires_grad=True)
    code = net.encode(x)
    assert code.norm(dim=1).tolist() == pytest.approx([0, 3])
    (net(x).sum() + net.decode(code).sum()).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *net.parameters()))


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e20])
def test_the_exact_form_inverts(scale):
    net, x = SVDNet((8, 4), (2, 3), 2, exact=True), scale * torch.randn(20, 2, 3)
    assert torch.allclose(net.decode(net.encode(x)), x, rtol=1e-5, atol=0)


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e20])
def test_the_exact_form_inverts_through_its_gsvd(scale):
    svd, x = SVDNet((8, 4), (2, 3), 2, exact=True).gsvd(), scale * torch.randn(20, 2, 3).double()
    assert torch.allclose(svd.unlift(svd.lift(x)), x, rtol=1e-5, atol=0)


@both_forms
def test_the_gsvd_is_the_svd_of_K(exact):
    net, x = SVDNet(convolutional(), (1, 4, 4), 3, exact=exact).double(), torch.randn(9, 1, 4, 4).double()
    svd = net.gsvd()
    assert net.training and not svd.certified
    v, K = svd.lift(x.numpy()), net.eval().K.weight.detach()
    assert np.allclose(svd.sigma, np.linalg.svd(K.numpy(), compute_uv=False))
    assert np.allclose(svd.U.T @ svd.U, np.eye(3))
    assert torch.allclose(v @ (svd.U @ svd.Sigma).T, net(x)) and torch.allclose(svd.output(v), net(x))
    assert torch.allclose(v @ v.T, net.encode(x) @ net.encode(x).T)
    assert torch.allclose(svd.unlift(v), net.decode(net.encode(x)))
    assert torch.autograd.gradcheck(svd.lift, x[:1].clone().requires_grad_())


def test_projections_follow_the_rank_of_K():
    net, x = SVDNet((6,), (4,), 3).double().requires_grad_(False), torch.randn(5, 4).double()
    net.K.weight[2] = 2 * net.K.weight[0]
    svd, K = net.gsvd(), net.K.weight
    v, in_rows = svd.lift(x), net.encode(x) @ torch.linalg.pinv(K) @ K
    assert torch.allclose(svd.row_space(v).norm(dim=1), in_rows.norm(dim=1))
    assert not svd.output(svd.null_space(v)).any()


def test_projections_of_a_certified_gsvd():
    module, x = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double(),
        torch.randn(6, 4).double(),
    )
    svd = certgsvd.gsvd(certgsvd.trace(module, x), x[0], effort="fast")
    v, matrix = svd.lift(x), svd.U @ svd.Sigma
    assert torch.allclose(svd.row_space(v), v @ torch.linalg.pinv(matrix) @ matrix)
    assert torch.allclose(svd.output(svd.null_space(v)), module(x[:1]))
    assert torch.equal(svd.row_space(v) + svd.null_space(v), v)


@both_forms
def test_training_learns_classes_and_inverse(exact):
    (x, y), net, done = blobs(), SVDNet((16, 6), (5,), 3, exact=exact), []
    options = {"epochs": 15, "batch_size": 60, "learning_rate": 0.02}
    twin, state = copy.deepcopy(net), torch.get_rng_state()
    losses = net.fit(x.numpy(), y.numpy(), **options, progress=lambda _, share: done.append(share))
    assert torch.equal(state, torch.get_rng_state()) and twin.fit(x, y, **options) == losses
    assert done[-1] == 1 and not net.training and (net(x).argmax(1) == y).all()
    assert (net.decode(net.encode(x)) - x).norm() < 0.25 * x.norm()


def test_one_output_learns_a_sign():
    (x, y), net = blobs(), SVDNet((4,), (5,), 1)
    net.fit(x, y == 0, epochs=30, learning_rate=0.05)
    assert torch.equal(net(x)[:, 0] > 0, y == 0)


def test_a_terminal_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("certgsvd.calls.BAR_DELAY", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    SVDNet((4,), (5,), 3).fit(*blobs(), epochs=2)
    shown = capsys.readouterr()
    assert "Epoch 2 of 2" in shown.err and not shown.out


def test_failed_training_keeps_the_weights():
    net = SVDNet((4,), (5,), 3)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(InputError, match="lower learning_rate"):
        net.fit(*blobs(), learning_rate=1e20)
    assert all(torch.equal(before[name], weight) for name, weight in net.state_dict().items())


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: SVDNet(nn.Linear(3, 4), (5,), 2), "encoder fails"),
        (lambda: SVDNet((4, 0), (5,), 2), "widths"),
        (lambda: SVDNet((2,), (5,), 4), "widen the encoder"),
        (lambda: SVDNet((4,), (6,), 2, decoder=nn.Linear(5, 3)), "decoder must turn 5"),
        (lambda: SVDNet((4,), (5,), 2, exact=True, decoder=(3,)), "no decoder"),
        (lambda: SVDNet((4,), (5,), 2).fit(*blobs()), "label 2"),
        (lambda: SVDNet((4,), (5,), 3).fit(*blobs(), epochs=0), "epochs"),
        (lambda: SVDNet((4,), (1,), 2).fit([[math.nan]], [0]), "NaN"),
        (lambda: SVDNet((4,), (1,), 2).fit(np.ones((1, 1), np.uint8), [0]), "uint8"),
        (lambda: SVDNet((4,), (1,), 2).fit([], []), "no samples"),
    ],
)
def test_refusals_name_the_cause(attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt()


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saving_loses_nothing(tmp_path, exact, dtype):
    net, x = SVDNet((6, 4), (2, 3), 2, exact=exact).to(dtype), torch.randn(4, 2, 3, dtype=dtype)
    net.save(tmp_path / "net.safetensors")
    again = SVDNet.load(tmp_path / "net.safetensors")
    assert torch.equal(again(x), net(x))
    assert torch.equal(again.decode(again.encode(x)), net.decode(net.encode(x)))


def test_own_modules_are_needed_again(tmp_path):
    path, x = tmp_path / "net.safetensors", torch.randn(4, 1, 4, 4)
    net = SVDNet(convolutional(), (1, 4, 4), 2, decoder=nn.Linear(9, 16))
    net.fit(x, [0, 1, 0, 1], epochs=2)
    net.save(path)
    assert torch.equal(SVDNet.load(path, convolutional(), nn.Linear(9, 16))(x), net(x))
    with pytest.raises(InputError, match="--decoder"):
        SVDNet.load(path, convolutional())
    with pytest.raises(InputError, match="does not fit"):
        SVDNet.load(path, nn.Conv2d(1, 2, 3), nn.Linear(9, 16))


def test_a_file_of_the_first_format_opens():
    """It holds e = relu(x), K = [[3, 0, 0], [0, 0, 1]], and a decoder that drops g's last entry."""
    net, x = SVDNet.load(STORED), torch.tensor([[2.0, 2.0]])
    assert net(x)[0].tolist() == pytest.approx([2 * math.sqrt(8), math.sqrt(8) / 3])
    assert net.decode(net.encode(x))[0].tolist() == pytest.approx([2 * math.sqrt(8) / 3] * 2)
    assert net.gsvd().sigma.tolist() == pytest.approx([3, 1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2, "new": 1}, "version 2"),
        ({"encoder": [10**9, 2]}, "more weights"),
        ({"outputs": 0}, "damaged"),
    ],
)
def test_a_wrong_layout_is_refused(tmp_path, change, cause):
    with safetensors.safe_open(STORED, "pt") as file:
        ((key, layout),) = file.metadata().items()
    metadata = {key: json.dumps(json.loads(layout) | change)}
    safetensors.torch.save_file(safetensors.torch.load_file(STORED), tmp_path / "n.safetensors", metadata)
    with pytest.raises(InputError, match=cause):
        SVDNet.load(tmp_path / "n.safetensors")


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "n.safetensors").write_bytes(STORED.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        SVDNet.load(tmp_path / "n.safetensors")
