import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from certgsvd.cli import app

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
EXAMPLE = EXAMPLES / "fashion_mlp.onnx"


@pytest.fixture
def run():
    """Run a command in this process."""
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def answer(run):
    """The strict JSON document that a command prints."""

    def parsed(*arguments, status=0):
        result = run(*arguments, "--json")
        assert result.exit_code == status, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)

    return parsed
