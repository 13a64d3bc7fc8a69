"""Which files are read, which are refused, and gzip for properties and models."""

import gc
import gzip
import re

import onnx
import pytest
import torch
from typer.testing import CliRunner

import certgsvd
from certgsvd import InputError
from certgsvd.cli import app
from certgsvd.files import Limit
from certgsvd.frontends.onnx import model_file
from certgsvd.frontends.properties import normal_form, vnnlib
from certgsvd.frontends.properties import property as properties
from certgsvd.frontends.sources import model_files
from tests.frontends.onnx_models import make_model
from tests.frontends.properties.oracle import model, reader

BOX = "(assert (<= 0 X_0 1)) (assert (<= 0 X_1 1))"
WHOLE = f"; entrée (one\n{BOX}\n(assert ; the output)\n(<= Y_0 Y_1))\n(check-sat)\n"
EITHER = "(assert (or (<= Y_0 0) (<= Y_1 0)))"


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path)


def second(x="X float32 [1,2]", y="Y float32 [2]", more="", rest="(assert (<= Y[0] 0.0))"):
    network = f"(declare-network f (declare-input {x}) {more} (declare-output {y}))"
    return f"(vnnlib-version <2.0>) {network} (assert (<= 0 X[0,0] 1)) (assert (<= 0 X[0,1] 1)) {rest}"


REFUSALS = [
    ("; nothing", "no condition on the outputs"),
    (BOX, "no condition on the outputs"),
    (BOX + "(assert (<= Y_0 Y_0))", "no condition on the outputs"),
    (BOX + "(assert (< Y_0 Y_0))", "say nothing: it compares constants"),
    (BOX + "(assert (or false (not true)))" + EITHER, "say nothing"),
    (BOX + "(assert (> X_1 1))" + EITHER, "say nothing: the bounds on X_1"),
    (BOX + "(assert (<= 2 Y_0 1))", "say nothing: two conditions on Y_0"),
    (BOX + "(assert (<= Y_0 5)) (assert (< 1 Y_0)) (assert (<= Y_0 1))", "say nothing"),
    (BOX + "(assert (< Y_0 Y_1)) (assert (<= Y_1 Y_0))", "say nothing"),
    (BOX + "(assert (>= (+ X_0 X_1) 1.5)) (assert (>= (- X_0 X_1) 0.6))" + EITHER, "no point of its boxes"),
    ("(assert (<= 0 X_0 1)) (assert (<= 0 X_1))" + EITHER, "X_1 has no upper bound"),
    (BOX + "(assert (<= Y_2 0))", "Y_2 is neither"),
    (BOX + "(assert (<= X_2 0))" + EITHER, "X_2 is neither"),
    (BOX + "(assert (<= Y_0 0,5))", "0,5 is neither"),
    (BOX + "(assert (<= Y_0 1e400))", "range of float64"),
    (BOX + "(assert (<= (* X_0 Y_0) 0))", "not linear"),
    (BOX + "(assert (<= (/ 1 Y_0) 0))", "not linear"),
    (BOX + "(assert (<= (abs Y_0) 0))", "(abs Y_0) is not understood"),
    (BOX + "(assert (<= () 0))", "() is not understood"),
    (BOX + "(assert (or))", "(or) is not understood"),
    (BOX + "(assert ((<= Y_0 0) 1 2))", "is not understood"),
    (BOX + "(assert (<= Y_0))", "is not understood"),
    (BOX + "(assert (<= Y_0 0) (<= Y_1 0))", "is not understood"),
    (BOX + f"(assert (<= Y_0 (* {'1e999 ' * 1000})))", "bits"),
    (BOX + EITHER + "(declare-const Y_0 Real)", "1 outputs, but the model gives 2"),
    (BOX + EITHER + "(declare-fun X_0 () Real)", "1 inputs, but the model takes 2"),
    (BOX + EITHER + "(declare-const X_0 Int)", "is not understood"),
    (BOX + EITHER * 1000, "more than 8,388,608 inequalities"),
    (BOX + EITHER + "(assert (or (<= X_0 1) (<= X_1 1)))" * 20, "more than 1,048,576 clauses"),
    (second().replace("2.0", "3.0"), "versions 1 and 2"),
    (second(x="X float32 [1,3]"), "shape (1, 3), but the model takes (2,)"),
    (second(x="X int32 [1,2]"), "one of the types"),
    (second(y="Y float32 [3]"), "3 outputs"),
    (second(y="X float32 [2]"), "both called X"),
    (second(more='(declare-hidden H float32 [2] "h")'), "hidden nodes"),
    (second(rest="(declare-network g (equal-to f))"), "one network"),
    (second(y="Y real [2,1]", rest="(assert (<= Y[0,1] 0.0))"), "Y[0,1] is neither"),
    (second(rest="(assert (<= X[0] Y[0]))"), "X[0] is neither"),
]


@pytest.mark.parametrize(("text", "message"), REFUSALS, ids=[text[-30:] for text, _ in REFUSALS])
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=f"p.vnnlib: .*{re.escape(message)}"):
        read(text)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("module", "limit", "most"),
    [
        (normal_form, "MAX_CLAUSES", 4),
        (normal_form, "MAX_ROWS", 4),
        (normal_form, "MAX_BOUNDS", 10),
        (properties, "MAX_COEFFICIENTS", 8),
    ],
)
def test_limits_are_exact(read, monkeypatch, module, limit, most):
    text = BOX + EITHER + "(assert (or (<= X_0 0.5) (<= X_1 0.5)))"
    monkeypatch.setattr(module, limit, most)
    assert len(read(text).clauses) == 4
    monkeypatch.setattr(module, limit, most - 1)
    with pytest.raises(InputError, match="split it"):
        read(text)


def test_the_user_is_told_of_clauses_that_were_left_out(read):
    claim = read(BOX + "(assert (or (and (<= 3 X_0) (<= Y_0 0)) (<= 1 Y_1 1) (< 1 Y_1 1)))")
    assert len(claim.clauses) == len(claim.low) == 1
    assert re.fullmatch("2 of .* left out.* bounds on X_0 .*", claim.notes[0])


def test_version_2_counts_entries_in_row_major_order(read, tmp_path):
    bounds = "".join(f"(assert (== in[0,{i // 3},{i % 3}] {i}.0))" for i in range(6))
    network = '(declare-network f (declare-input in Real [1, 2, 3] "x") (declare-output out float32 []))'
    text = f"(vnnlib-version <2.0>) {network} {bounds} (assert (!= out 1.0))"
    claim = read(text, model((2, 3), 1))
    assert claim.low.tolist() == [[[0, 1, 2], [3, 4, 5]]] and len(claim.clauses) == 2
    assert 'input "x"' in claim.notes[0]
    assert certgsvd.read_vnnlib(tmp_path / "p.vnnlib", (6,)).high.tolist() == list(range(6))
    with pytest.raises(InputError, match="the model takes"):
        read(text, model((3, 2), 1))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("cp1252", "\r")])
def test_files_as_they_are_saved(tmp_path, pack, encoding, newline):
    (path := tmp_path / "p.vnnlib.gz").write_bytes(pack(WHOLE.replace("\n", newline).encode(encoding)))
    assert certgsvd.read_property(path, model()).clauses.outputs.tolist() == [[[1, -1]]]
    assert certgsvd.read_vnnlib(path, (2,)).high.tolist() == [1, 1]


def test_gzip_is_checked_and_the_limit_is_on_its_content(tmp_path, monkeypatch):
    path, content = tmp_path / "p.vnnlib.gz", WHOLE.encode() + b" " * 10**5
    packed = gzip.compress(content)
    for damaged in (packed[:-9], packed[:-8] + bytes(8), packed[:12] + bytes(9) + packed[21:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or damaged"):
            certgsvd.read_property(path, model())
    monkeypatch.setattr(vnnlib, "LIMIT", Limit(len(content), "split it"))
    path.write_bytes(packed)
    assert len(certgsvd.read_property(path, model()).clauses) == 1
    for longer in (packed + gzip.compress(b" "), content + b" "):
        path.write_bytes(longer)
        with pytest.raises(InputError, match="limit"):
            certgsvd.read_property(path, model())


def test_a_gzipped_model(tmp_path, monkeypatch):
    source = make_model("y = MatMul(x, w)", ("N", 2), w=torch.tensor([[3.0, 0], [0, 1]]).numpy())
    source.doc_string = " " * 10**4
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    content = (tmp_path / "m.onnx").read_bytes()
    (path := tmp_path / "M.ONNX.GZ").write_bytes(gzip.compress(content))
    assert certgsvd.load(path)(torch.ones(1, 2)).tolist() == [[3, 1]]
    assert tmp_path / "m.data" in model_files(str(path))
    assert CliRunner().invoke(app, ["lipschitz", str(path), "--effort", "fast"]).exit_code == 0
    for most in (len(content) - 1, len(content) + 15):
        monkeypatch.setattr(model_file, "LIMIT", Limit(most, "shrink it"))
        with pytest.raises(InputError, match="shrink it"):
            certgsvd.load(path)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "boxes", "shape"),
    [
        ("acasxu/prop_6", 5, 5, 2, (8, 1)),
        ("acasxu/prop_7", 5, 5, 1, (2, 3)),
        ("nn4sys/lindex_200", 1, 1, 200, (400, 1)),
    ],
)
def test_the_competitions_files(corpus, name, inputs, outputs, boxes, shape):
    claim = certgsvd.read_property(corpus / "vnncomp" / f"{name}.vnnlib.gz", model((inputs,), outputs))
    assert (len(claim.low), claim.clauses.limits.shape) == (boxes, shape)
