import dataclasses
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import certgsvd
from certgsvd.cli import app
from certgsvd.core.radii import query
from certgsvd.core.radii.routes import ROUTES
from certgsvd.runs import workload
from certgsvd.runs.job import Job
from certgsvd.runs.journal import Journal
from tests.nets import classifier_of, mlp, random_layers

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

# The command, in chunks of two samples, killed as it starts on its third.
KILLED = """
import os, signal
from certgsvd.cli import main
from certgsvd.core.radii import query
from certgsvd.core.radii.routes import ROUTES
from certgsvd.runs import job
query.CHUNK_SAMPLES["cpu"], run = 2, job.Job.run
job.Job.run = lambda self, chunk, report: (
    os.kill(os.getpid(), signal.SIGKILL) if chunk.first == 4 else run(self, chunk, report)
)
main()
"""


@pytest.fixture
def worked(monkeypatch):
    """The first sample of each chunk, of two, that is computed."""
    firsts, run = [], Job.run
    monkeypatch.setitem(query.CHUNK_SAMPLES, "cpu", 2)
    monkeypatch.setattr(Job, "run", lambda job, chunk, report: firsts.append(chunk.first) or run(job, chunk))
    return firsts


@pytest.fixture
def radius(tmp_path):
    network, x = mlp(*random_layers(3, 6, 6, 3)), torch.randn(2, 3, dtype=torch.float64)
    usual = {"network": network, "x": x, "effort": "fast", "device": "cpu", "journal": tmp_path / "kept"}
    return lambda **changes: certgsvd.radius(**usual | changes)


def same(a, b):
    return a.certificate().document.seal == b.certificate().document.seal


def test_a_killed_run_resumes_and_writes_the_same_certificate(tmp_path, worked):
    files = EXAMPLES / "fashion_mlp.onnx", EXAMPLES / "fashion_samples.npz"
    command = ["radius", *map(str, files), "--limit", "6", "--effort", "fast", "--device", "cpu", "-o"]
    resumed, whole = tmp_path / "resumed.cert", tmp_path / "whole.cert"
    killed = f"import torch; torch.set_num_threads({torch.get_num_threads()}){KILLED}"
    assert subprocess.run([sys.executable, "-c", killed, *command, resumed]).returncode == -signal.SIGKILL
    outcome = CliRunner().invoke(app, [*command, str(resumed)])
    assert worked == [4] and "4 samples came from an earlier run" in outcome.stderr
    CliRunner().invoke(app, [*command, str(whole)])
    assert resumed.read_bytes() == whole.read_bytes()
    assert set(tmp_path.iterdir()) == {resumed, whole}


@pytest.mark.parametrize("norm", [2, "inf"])
def test_slopes_multipliers_and_wrong_labels_come_back(radius, worked, norm):
    labels = radius(journal=None).predicted
    labels[0] = (labels[0] + 1) % 3
    runs = [radius(y=labels, norm=norm, effort="balanced") for _ in range(2)]
    assert any(proof.decisions for own in runs[1].proofs for proof in own)
    assert worked == [0, 0] and same(*runs)


def test_rows_of_labels_come_back(radius, worked):
    rule = {"task": "multilabel", "threshold": 0}
    labels = radius(journal=None, **rule).predicted
    labels[0, 1] ^= 1
    runs = [radius(y=labels, **rule) for _ in range(2)]
    assert worked == [0, 0] and same(*runs) and runs[1].correct.tolist() == [False, True]


def test_another_question_uses_no_chunk(radius, worked):
    first = radius()
    changes = [
        {"network": mlp(*random_layers(3, 6, 6, 3))},
        {"x": first.x + 1e-9},
        {"y": first.label},
        {"norm": "inf"},
        {"eps": 0.01},
        {"eps": 0.01, "eps_only": True},
        {"arithmetic": "real"},
        {"domain": certgsvd.Domain(-9, 9)},
        {"seed": 1},
        {"task": "multilabel", "threshold": 0},
        {"task": "multilabel", "threshold": 0.01},
    ]
    for change in changes:
        radius(**change)
    assert worked == [0] * (1 + len(changes))


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-9],
        lambda own, other: own[:-1] + bytes([own[-1] ^ 1]),
        lambda own, other: other,
    ],
)
def test_a_damaged_chunk_alone_is_done_again(radius, worked, tmp_path, damage):
    first = radius(x=torch.randn(3, 3))
    own, other = sorted(tmp_path.rglob("*.safetensors"))
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert same(radius(x=first.x), first) and worked == [0, 2, 0]


@pytest.mark.parametrize(
    "forge",
    [
        lambda found: {"radius": found.radius * 1.01},
        lambda found: {"radius": found.radius * torch.nan},
        lambda found: {"radius": found.radius[:1]},
        lambda found: {"attack_radius": found.attack_radius * 0.99},
        lambda found: {"label": (found.label + 1) % 3},
        lambda found: {"proofs": [[], []]},
    ],
)
def test_a_sealed_chunk_that_claims_too_much_is_done_again(radius, worked, tmp_path, forge):
    class Forging(Journal):
        def save(self, chunk, found):
            super().save(chunk, dataclasses.replace(found, **forge(found)))

    first = radius(journal=Forging(tmp_path / "kept"))
    assert same(radius(), first) and worked == [0, 0]


def test_only_the_runs_own_files_are_removed(radius, worked, tmp_path):
    journal = Journal(tmp_path / "kept")
    radius(journal=journal)
    (run,) = journal.folder.iterdir()
    own = set(run.iterdir())
    (run / "notes.txt").write_text("mine")
    radius(seed=1)
    before = set(tmp_path.rglob("*"))
    journal.clear()
    assert before - set(tmp_path.rglob("*")) == own


def test_a_second_run_with_the_same_output_is_refused_and_touches_nothing(tmp_path, worked, monkeypatch):
    files = EXAMPLES / "fashion_mlp.onnx", EXAMPLES / "fashion_samples.npz"
    output, save, seconds = tmp_path / "same.cert", Journal.save, []
    command = ["radius", *map(str, files), "--limit", "4", "--effort", "fast", "-o", str(output)]

    def save_then_start_another(journal, chunk, found):
        save(journal, chunk, found)
        before = set(tmp_path.rglob("*"))
        seconds.append(CliRunner().invoke(app, command))
        assert set(tmp_path.rglob("*")) == before

    monkeypatch.setattr(Journal, "save", save_then_start_another)
    assert CliRunner().invoke(app, command).exit_code == 0 and worked == [0, 2]
    assert [(second.exit_code, "another run" in second.stderr) for second in seconds] == [(2, True)] * 2
    assert list(tmp_path.iterdir()) == [output]


def test_a_file_in_the_way_is_refused_before_the_work(radius, worked, tmp_path):
    (tmp_path / "kept").write_text("mine")
    with pytest.raises(certgsvd.InputError, match="cannot keep finished samples"):
        radius()
    assert not worked and (tmp_path / "kept").read_text() == "mine"


def test_chunks_shrink_as_the_work_grows():
    def size(width, effort):
        classifier = classifier_of(mlp(*random_layers(width, width, width, width, 10)).graph)
        question = query.Query(classifier, 2.0, certgsvd.Domain(), None)
        return workload.chunk_size(question, workload.Effort(effort), "cpu", ROUTES)

    assert size(8, "fast") >= size(512, "fast") > size(512, "balanced") > size(512, "thorough") >= 1
