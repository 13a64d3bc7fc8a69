import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from certgsvd.cli import app
from tests.cli import workspace

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
EXAMPLE = EXAMPLES / "fashion_mlp.onnx"
# Built once, since that takes longer than most refusals.
COMMANDS = typer.main.get_command(app)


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


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    workspace.fill(folder)
    return folder


@pytest.fixture
def here(filled, tmp_path, monkeypatch):
    """A copy of the workspace, as the current folder."""
    folder = shutil.copytree(filled, tmp_path / "here")
    monkeypatch.chdir(folder)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return folder


@pytest.fixture
def refused(here):
    """The message of a command that must fail with that status, and leave every file as it was."""

    def message(command, status=2):
        before, both = workspace.snapshot(here), io.StringIO()
        with contextlib.redirect_stdout(both), contextlib.redirect_stderr(both):
            ended = COMMANDS.main(command.split(), standalone_mode=False)
        said = both.getvalue()
        assert ended == status and "Traceback" not in said, f"{command}: {said}"
        assert workspace.snapshot(here) == before, command
        return said

    return message
