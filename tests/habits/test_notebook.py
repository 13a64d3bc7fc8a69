"""Results at a prompt and in a real notebook."""

import io
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

import certgsvd
from certgsvd import calls, progress
from certgsvd.display import Displayed
from certgsvd.reporting import headlines, notebook

FAST = {"effort": "fast"}
CELLS = [
    "import torch, certgsvd, certgsvd.calls\ncertgsvd.calls.BAR_DELAY = 0\n"
    "net = certgsvd.load('examples/fashion_mlp.onnx')\nnet",
    "samples = certgsvd.read_data('examples/fashion_samples.npz', net.input_shape, limit=3)\n"
    "radii = certgsvd.radius(net, samples, domain=(0, 1), effort='fast')\nradii",
    "radii.plot()",
]


def test_a_real_notebook_shows_a_bar_a_report_and_a_picture():
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    bars = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"] == "update_display_data":
                bars.append(message["content"]["data"].get("text/html", ""))
            return super().process_message(message, *rest)

    Client(book, kernel_name="python3").execute(cwd=Path(certgsvd.__file__).parents[1])
    assert all(output.output_type != "stream" for cell in book.cells for output in cell.outputs)
    network, radii, picture = (cell.outputs[-1].data for cell in book.cells)
    assert network["text/plain"].startswith("<Network 'fashion_mlp.onnx'")
    assert "Least robust samples" in radii["text/html"] and "over 3 samples" in radii["text/plain"]
    assert "image/png" in picture and len(book.cells[2].outputs) == 1
    assert bars[0].startswith("<progress") and not bars[-1]


def test_each_kind_of_result_has_a_line_html_and_a_figure(net, x, radii, tmp_path):
    box, svd = (x[0] - 1, x[0] + 1), certgsvd.gsvd(net, witnesses=False, **FAST)
    refuted = certgsvd.prove(net, certgsvd.Property.of(net, box, safe=lambda _, y: y[0] >= 50))
    results = [
        radii,
        certgsvd.lipschitz(net, norm=1, **FAST),
        certgsvd.output_range(net, domain=box, gap=10, **FAST),
        refuted,
        certgsvd.verify(refuted.certificate(), net),
        certgsvd.guided_attack(net, x[:2], queries=50),
        svd.coordinates(x),
    ]
    for result in results:
        assert len(repr(result)) < 150 and repr(result).startswith(f"<{type(result).__name__} ")
        html = result._repr_html_()
        assert "<section>" in html and "<cat>" not in html and not re.search(r"^(body|:root) \{", html, re.M)
        assert "\n& { --ink" in html
        assert result.plot().axes[0].has_data()
    radii.plot(tmp_path / "radii.svg")
    assert "Certified" in (tmp_path / "radii.svg").read_text("utf-8")


def test_no_result_is_left_out():
    def below(kind):
        return [own for direct in kind.__subclasses__() for own in (direct, *below(direct))]

    for kind in below(Displayed):
        assert kind.__repr__ is Displayed.__repr__
        assert headlines.headline.dispatch(kind) is not headlines.headline.dispatch(object)
        assert not {*notebook.CHARTS, *notebook.FIGURES}.isdisjoint(kind.__mro__)


@pytest.mark.parametrize(("given", "shown"), [({}, True), ({"progress": False}, False)])
def test_a_terminal_gets_a_bar_unless_it_is_declined(given, shown, net, x, monkeypatch):
    monkeypatch.setattr(calls, "BAR_DELAY", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    certgsvd.radius(net, x[:1], attack=False, **FAST, **given)
    assert ("Samples 1 to 1" in stderr.getvalue()) == shown and not progress._has_bar.get()


def test_the_report_lists_a_blocks_layers_by_their_names(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).eval()
    certgsvd.report(certgsvd.lipschitz(layers, torch.zeros(1, 2), **FAST), tmp_path / "report.md")
    assert "| 0, 1 | Dense, Affine |" in (tmp_path / "report.md").read_text("utf-8")
