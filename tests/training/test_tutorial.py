"""The manual's tutorial, with a few images and noisy copies of them to train on."""

import shlex
import shutil
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from certgsvd.cli import app
from tests.test_docs import ROOT, TUTORIAL, steps_of

SMALL = ["--epochs", "6", "--batch-size", "32", "--learning-rate", "0.003", "--effort", "fast"]


def test_a_gate_fails_the_model_is_hardened_and_the_gate_passes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    shutil.copytree(ROOT / "examples", "examples")
    with np.load("examples/fashion_samples.npz") as samples:
        x, y = samples["x"][6:10], samples["y"][6:10]
    np.savez("examples/fashion_samples.npz", x=x, y=y)
    noise = np.random.default_rng(0).normal(0, 0.05, (50 * len(x), *x.shape[1:]))
    np.savez("train.npz", x=(x.repeat(50, 0) + noise).astype(np.float32), y=y.repeat(50))
    ran = []
    for kind, code in steps_of(TUTORIAL):
        if kind == "toml":
            Path("certgsvd.toml").write_text(code, "utf-8")
            continue
        words = shlex.split(code, comments=True)
        extra = SMALL if words[0] == "harden" else ["--certificates", f"run{len(ran)}"]
        ran.append((words, CliRunner().invoke(app, [*words, *extra], catch_exceptions=False)))
    assert [result.exit_code for _, result in ran] == [1, 0, 0], [result.output for _, result in ran]
    advised = f"certgsvd {shlex.join(ran[1][0])}".replace("train.npz", "TRAINING_DATA")
    assert advised in " ".join(ran[0][1].output.split()) and "No effort can prove it" in ran[0][1].output
    CliRunner().invoke(app, ["report", "run0/1-fashion-1.cert", "-o", "report.md"])
    assert "No effort can prove it" in (report := Path("report.md").read_text("utf-8"))
    assert "certgsvd harden MODEL" in report
