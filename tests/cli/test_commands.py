import subprocess
import sys

import numpy as np
import pytest

import certgsvd
from tests.cli.conftest import EXAMPLE, EXAMPLES

FAST = ("--effort", "fast")


@pytest.fixture
def factory(tmp_path):
    def write(body):
        (tmp_path / "model.py").write_text(f"import torch\nfrom torch import nn\ndef make():\n    {body}\n")
        return f"{tmp_path / 'model.py'}:make", "--input-shape", "1", *FAST

    return write


def test_help_imports_nothing_heavy():
    code = "import sys, certgsvd.cli; print({'torch', 'sympy', 'numpy', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_help_promises_only_what_the_command_does(run):
    def said(command):
        return " ".join(run(command, "--help").stdout.split())

    assert ".onnx" in said("lipschitz") and "never gives a worse" in said("lipschitz")
    assert "file.py:factory" in said("harden") and not any(
        end in said("harden") for end in (".onnx", ".nnet", ".pt2")
    )
    for command in ("gsvd", "spectrum", "bias", "pullback", "estimate"):
        assert "a single σ can rise" in said(command)


def test_an_onnx_model_does_not_import_the_compiler():
    code = 'import sys, certgsvd as c; print(c.lipschitz(sys.argv[1], effort="fast"), *sys.modules)'
    assert "torch._dynamo" not in subprocess.check_output([sys.executable, "-c", code, EXAMPLE], text=True)


def test_a_search_with_gradients_does_not_import_sympy():
    code = """import sys, torch, certgsvd as c, certgsvd.reporting.documents
print(c.radius(sys.argv[1], torch.rand(1, 1, 28, 28), norm="inf", splitting=0), *sys.modules)"""
    assert "sympy" not in subprocess.check_output([sys.executable, "-c", code, EXAMPLE], text=True)


def test_both_front_ends_agree_on_the_example(answer):
    exported = answer("lipschitz", EXAMPLE, *FAST)
    weights = "--weights", EXAMPLES / "fashion_mlp.safetensors", "--input-shape", "1,28,28"
    traced = answer("lipschitz", f"{EXAMPLES / 'models.py'}:fashion_mlp", *weights, *FAST)
    assert 0 < exported["lower"] <= exported["upper"] == pytest.approx(traced["upper"], rel=1e-3)
    assert {"upper_log10", "method", "formula"} <= set(exported)
    assert np.prod([block["bound"] for block in exported["blocks"]]) == pytest.approx(exported["block_bound"])


def test_std_rescales_the_bound(answer):
    plain, scaled = (answer("lipschitz", EXAMPLE, *FAST, *more) for more in ((), ("--std", "0.5")))
    assert scaled["block_bound"] == pytest.approx(2 * plain["block_bound"])


def test_max_decides_the_status(run, answer):
    bracket = answer("lipschitz", EXAMPLE, *FAST)
    between = (bracket["lower"] + bracket["upper"]) / 2
    for limit, status, verdict in ((1e9, 0, "proved"), (between, 1, "not proved"), (1e-9, 1, "refuted")):
        result = run("lipschitz", EXAMPLE, *FAST, "--max", limit)
        assert result.exit_code == status and result.stdout.strip().endswith(f": {verdict}")


def test_gsvd_at_an_anchor(run, answer, tmp_path):
    np.save(tmp_path / "anchor.npy", np.full((28, 28), 128, np.uint8))
    command = "gsvd", EXAMPLE, *FAST, "--anchor", tmp_path / "anchor.npy", "--slack", 0.25
    assert "--scale" in run(*command).stderr
    document = answer(*command, "--scale", 255)
    assert document["certified"] and document["sigma"] == sorted(document["sigma"], reverse=True)
    assert document["distortion"] == pytest.approx([0.5, 13**0.5])
    assert "certified" in run(*command, "--scale", 255).stdout


def test_a_bound_past_float64_is_null_and_the_models_prints_stay_off_stdout(answer, factory):
    layers = "[nn.Linear(1, 1) for _ in range(12)]; [layer.weight.data.fill_(1e30) for layer in layers]"
    model = factory(
        f"print('hi'); layers = {layers}; return nn.Sequential(*(m for l in layers for m in (l, nn.Tanh())))"
    )
    document = answer("lipschitz", *model, "--untrained")
    assert document["upper"] is None and document["upper_log10"] == pytest.approx(360)


@pytest.mark.parametrize(
    "body, options, message",
    [
        ("return nn.Sequential(nn.ReLU(), nn.Hardshrink())", (), "layer '1'"),
        ("raise SystemExit(0)", (), "SystemExit"),
        ("return nn.ReLU()", ("--max", "nan"), "--max"),
        ("return nn.ReLU()", ("--mean", "a"), "--mean"),
        ("return nn.ReLU()", ("--device", "tpu"), "device"),
        ("return nn.ReLU()", ("--weights", "absent.pt"), "absent.pt"),
    ],
)
def test_bad_input_is_status_2(run, factory, body, options, message):
    result = run("lipschitz", *factory(body), *options, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("fault, status", [(ZeroDivisionError, 3), (KeyboardInterrupt, 130)])
def test_no_failure_reads_as_a_pass(run, monkeypatch, fault, status):
    def fail(*arguments, **options):
        raise fault

    monkeypatch.setattr(certgsvd, "lipschitz", fail)
    result = run("lipschitz", EXAMPLE, "--max", 1e9)
    assert (result.exit_code, result.stdout) == (status, "")


def test_names_cannot_steer_the_terminal(run, tmp_path):
    model = tmp_path / "[bold]\x1b[2J.onnx"
    model.write_bytes(EXAMPLE.read_bytes())
    shown = run("lipschitz", model, *FAST).stdout
    assert "[bold]\\x1b[2J" in shown and "\x1b" not in shown


def test_a_limit_on_a_single_point_is_refused(refused):
    assert "single point" in refused("lipschitz net.onnx --box 1 1 --max 1")
