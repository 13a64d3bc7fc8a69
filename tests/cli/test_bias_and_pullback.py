import matplotlib.image
import numpy as np
import pytest
import torch
from torch import nn

from certgsvd import SVDNet
from tests.cli.conftest import EXAMPLE, EXAMPLES

SAMPLES = EXAMPLES / "fashion_samples.npz"


@pytest.fixture
def saved(tmp_path):
    SVDNet((12,), (1, 28, 28), 10, decoder=()).save(tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def test_bias_of_an_ordinary_model(answer, tmp_path):
    found = answer("bias", EXAMPLE, SAMPLES, "--effort", "fast", "--plot", tmp_path / "bias.png")
    assert found["sigma"] == answer("gsvd", EXAMPLE, "--effort", "fast", "--objective", "volume")["sigma"]
    assert [row["count"] for row in found["classes"]] == np.bincount(np.load(SAMPLES)["y"]).tolist()
    assert all(0.1 <= row["null_share"] <= 1 - row["leading_share"] for row in found["classes"])
    assert matplotlib.image.imread(tmp_path / "bias.png").std() > 0


def test_bias_of_an_svdnet_with_its_own_encoder(run, answer, tmp_path):
    (tmp_path / "parts.py").write_text(
        "from torch import nn\ndef encoder():\n    return nn.Conv2d(1, 1, 25)\n"
    )
    net = SVDNet(nn.Conv2d(1, 1, 25), (1, 28, 28), 10, exact=True)
    net.save(tmp_path / "net.safetensors")
    command = "bias", tmp_path / "net.safetensors", SAMPLES
    assert "--encoder" in run(*command).stderr
    command += "--encoder", f"{tmp_path / 'parts.py'}:encoder"
    found = answer(*command)
    assert found["sigma"] == pytest.approx(torch.linalg.svdvals(net.K.weight).tolist(), rel=1e-5)
    assert f"effective rank {found['effective_rank']:.2f} of 10" in " ".join(run(*command).stdout.split())


@pytest.mark.parametrize("more", [(), ("--towards", "5,6")])
def test_pullback_saves_what_it_measured(run, answer, saved, tmp_path, more):
    command = "pullback", saved, SAMPLES, "--samples", "1,2", "--columns", "3", *more
    found = answer(*command, "-o", tmp_path / "grid.npz", "--plot", tmp_path / "grid.svg")
    stored = np.load(tmp_path / "grid.npz")
    outputs = SVDNet.load(saved).double()(torch.tensor(stored["x"])).detach().numpy()
    assert np.allclose(np.linalg.norm(outputs - stored["target"], axis=1), np.ravel(found["error"]))
    picture = (tmp_path / "grid.svg").read_text()
    assert all(f">{error:.1%}<" in picture for error in np.ravel(found["relative_error"]))
    assert f"{max(found['relative_error'][1]):.1%}" in run(*command).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("bias", "--plot", "bias.txt"), ".png"),
        (("bias", "--mean", "0.5", "--box", "0", "1"), "drop --mean, --box"),
        (("pullback", "--towards", "1"), "--samples"),
        (("pullback", "--hold"), "--towards"),
        (("pullback", "--samples", "100"), "0 to 99"),
    ],
)
def test_bad_options_name_the_cause(run, saved, arguments, cause):
    result = run(arguments[0], saved, SAMPLES, *arguments[1:])
    assert result.exit_code == 2 and cause in result.stderr


def test_plain_weights_are_no_svdnet(run):
    result = run("bias", EXAMPLES / "fashion_mlp.safetensors", SAMPLES)
    assert result.exit_code == 2 and "--weights" in result.stderr


def test_only_images_are_drawn(run, tmp_path):
    SVDNet((4,), (3,), 2).save(tmp_path / "net.safetensors")
    np.save(tmp_path / "x.npy", np.eye(9, 3) + 1)
    result = run("pullback", tmp_path / "net.safetensors", tmp_path / "x.npy", "--plot", tmp_path / "a.png")
    assert result.exit_code == 2 and "-o" in result.stderr
