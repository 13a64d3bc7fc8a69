"""The commands and snippets that the manual shows are run, on a few of the example's samples."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import certgsvd
from certgsvd.cli import app
from tests.prove.cases import vnnlib

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STEP = re.compile(
    r"^```(python|toml|lisp)\n(.*?)^```|^(?:\$ |    )?(?:pip install \. && )?certgsvd ([a-z]+ ?[^\n]*)$",
    re.M | re.S,
)
# tests/training runs it.
TUTORIAL = ROOT / "docs" / "hardening.md"
COMMANDS = {command.name for command in app.registered_commands}
# These need a cluster or the results of a long training run. Other tests cover the same options.
ELSEWHERE = ("--ray", "build/", "epoch_10/")


@pytest.fixture
def given(tmp_path, monkeypatch):
    """The files, and the names, that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    with np.load("examples/fashion_samples.npz") as samples:
        x, y = samples["x"][:12], samples["y"][:12]
    np.savez("examples/fashion_samples.npz", x=x, y=y)
    np.savez("DATA.npz", x=x, y=y)
    for name in ("data", "held_out", "test"):
        np.savez(f"{name}.npz", x=x[1:2], y=y[1:2])
    for name in ("model", "old", "MODEL"):
        shutil.copy("examples/fashion_mlp.onnx", f"{name}.onnx")
    header = ",".join(["label", *(f"pixel{i}" for i in range(784))])
    np.savetxt("digits.csv", np.c_[y, x.reshape(12, -1) * 255], "%d", ",", header=header, comments="")
    net = certgsvd.load("model.onnx")
    for name in ("gsvd", "last_week"):
        certgsvd.gsvd(net, construction="gains").save(f"{name}.cert")
    box = [(float(pixel) - 0.001, float(pixel) + 0.001) for pixel in x[1].ravel()]
    Path("robust.vnnlib").write_text(vnnlib(f"(<= Y_{y[1]} Y_{(y[1] + 1) % 10})", box, outputs=10))
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    return {
        "certgsvd": certgsvd,
        "np": np,
        "net": net,
        "function": net,
        "x": x,
        "y": y,
        "other": x / 2,
        "clean": x,
        "suspects": x / 2,
        "weights": np.ones((28, 1)) / 28,
        "encoder": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 16)),
        "v": torch.ones(1, 17),
    }


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert not [name for name in certgsvd.__all__ if not re.search(rf"(`|certgsvd\.){name}\b", page)]


def steps_of(page):
    found = STEP.findall(page.read_text("utf-8"))
    return [
        (kind, code or line)
        for kind, code, line in found
        if kind or (line.split()[0] in COMMANDS and not any(word in line for word in ELSEWHERE))
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if steps_of(page) and page != TUTORIAL],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_what_a_page_shows_works(page, given):
    for kind, code in steps_of(page):
        if kind == "python":
            exec(code, given)
            Path("model.py").write_text(code, "utf-8")
        elif kind == "toml" and code.startswith("# certgsvd.toml"):
            Path("certgsvd.toml").write_text(code, "utf-8")
        elif kind == "lisp":
            Path(code.split()[1]).write_text(code, "utf-8")
        elif not kind:
            words = shlex.split(
                code.replace("MODEL", "MODEL.onnx").replace("DATA", "DATA.npz"), comments=True
            )
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, f"{code}\n{result.output}"
