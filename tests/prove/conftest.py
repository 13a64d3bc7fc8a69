import pytest

import certgsvd
from certgsvd.search.trees.engine import WORK
from tests.cli.conftest import answer, run  # noqa: F401
from tests.prove import cases


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    cases.fill(folder := tmp_path_factory.mktemp("prove"))
    return folder


@pytest.fixture(scope="package")
def network(files):
    return certgsvd.load(files / "triangle.onnx")


@pytest.fixture(scope="package")
def proof(files, network):
    return certgsvd.prove(network, files / "true.vnnlib")


@pytest.fixture(scope="package")
def refutation(files, network):
    return certgsvd.prove(network, files / "false.vnnlib")


@pytest.fixture
def here(tmp_path, monkeypatch):
    cases.fill(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return tmp_path


@pytest.fixture
def little_work(monkeypatch):
    """So that a search that cannot end is soon over."""
    for effort in WORK:
        monkeypatch.setitem(WORK, effort, 1e9)
