import json

import numpy as np
import pytest
from typer.testing import CliRunner

from certgsvd.cli import app
from tests.gate.linear import LABELS, SAMPLES, write_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    write_model(tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", x=SAMPLES, y=LABELS)
    return tmp_path


@pytest.fixture
def run():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def gate(folder, run):
    """Check that configuration, from another folder, and give the exit status and the results."""

    def checked(text, *options, name="certgsvd.toml"):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        outcome = run("check", folder / name, "--json", *options)
        document = json.loads(outcome.stdout, parse_constant=pytest.fail)
        assert document["passed"] == (outcome.exit_code == 0)
        return outcome.exit_code, document["results"]

    return checked
