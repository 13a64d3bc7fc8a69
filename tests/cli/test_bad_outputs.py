"""Every output on a full disk, at a path that will not do, and under a signal."""

import contextlib
import io
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import matplotlib.font_manager  # noqa: F401 (writes its cache now, while there is room)
import numpy as np
import onnx
import pytest
import torch

import certgsvd
from certgsvd.cli import app
from certgsvd.gate import run as gate_run
from certgsvd.runs.job import Job
from tests.cli.workspace import FACTORY, X, snapshot
from tests.conftest import require

RADIUS = "radius net.onnx data.npz --effort fast --limit 2"
ATTACK = "attack net.onnx data.npz --task classify --queries 60"
PULLBACK = "pullback svdnet.safetensors data.npz"
# Each command, up to the name of the file that it writes, and that name.
WRITERS = {
    "lipschitz net.onnx --effort fast -o": "out.cert",
    "gsvd net.onnx --effort fast -o": "out.cert",
    f"{RADIUS} -o": "out.cert",
    f"{RADIUS} --counterexamples": "out.npz",
    f"{ATTACK} --limit 2 --counterexamples": "out.npz",
    f"{ATTACK} --plot": "out.svg",
    "estimate net.onnx data.npz --queries 20 --no-compare --plot": "out.svg",
    "bias svdnet.safetensors data.npz --plot": "out.svg",
    f"{PULLBACK} -o": "out.npz",
    "range triangle.onnx --box 0 1 --gap 9 -o": "out.cert",
    "prove triangle.onnx true.vnnlib -o": "out.cert",
    "prove triangle.onnx false.vnnlib --counterexample": "out.npz",
    "report bound.cert -o": "out.md",
    "check --junit": "out.xml",
}


@contextlib.contextmanager
def room_for(size):
    """No file can grow past that many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # A module that is first imported now would leave a truncated .pyc file.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def no_work(monkeypatch):
    """Loading a model or deciding a requirement is now a fault, with status 3."""
    for owner, name in ((certgsvd, "load"), (certgsvd, "load_bare"), (certgsvd.SVDNet, "load")):
        monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    monkeypatch.setattr(gate_run, "decide", lambda *_: 1 / 0)


@pytest.mark.parametrize(("command", "name"), WRITERS.items())
def test_a_disk_that_fills_up_keeps_the_earlier_file(here, refused, command, name):
    (here / name).write_text("earlier")
    with room_for(100):
        said = refused(f"{command} {name}")
    assert name in said and "File too large" in said


def test_the_gates_other_outputs_on_a_disk_that_fills_up(here, refused, monkeypatch):
    (here / "evidence").mkdir()
    for name in ("evidence/1-net-1.cert", "summary.md"):
        (here / name).write_text("earlier")
    with room_for(100):
        assert "File too large" in refused("check --certificates evidence")
        monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
        assert "cannot write summary.md" in refused("check")


@pytest.mark.parametrize(("command", "name"), WRITERS.items())
def test_a_path_that_will_not_do_is_refused_before_the_work(here, refused, no_work, command, name):
    (here / f"folder-{name}").mkdir()
    (here / f"loop-{name}").symlink_to(f"loop-{name}")
    for start in ("absent/", "net.onnx/", "folder-", "loop-", "long" * 70):
        assert "cannot write" in refused(f"{command} {start}{name}")
    with room_for(0):
        assert "File too large" in refused(f"{command} {name}")


def test_other_paths_that_will_not_do(here, refused, no_work, monkeypatch):
    assert "must end in" in refused(f"{PULLBACK} --plot out.gif")
    assert "cannot write certificates" in refused("check --certificates model.py")
    (here / "evidence/1-net-1.cert").mkdir(parents=True)
    assert "cannot write" in refused("check --certificates evidence")
    with monkeypatch.context() as patch:
        # Permissions do not bind root.
        patch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
        assert "read-only" in refused("lipschitz net.onnx -o bound.cert")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "absent/summary.md")
    assert "cannot write" in refused("check")


@pytest.mark.parametrize(
    "command",
    [
        "lipschitz net.onnx -o ./net.onnx",
        "lipschitz net.onnx -o link",
        "lipschitz split.onnx -o split.data",
        "lipschitz net.onnx --vnnlib box.vnnlib -o box.vnnlib",
        "lipschitz net.onnx --center one.npy --within 1 -o one.npy",
        "lipschitz two.onnx --input x --fix b=one.npy -o one.npy",
        f"lipschitz {FACTORY} -o model.py",
        "lipschitz model:build --input-shape 2 -o model.py",
        f"gsvd {FACTORY} --weights weights.pt -o weights.pt",
        "gsvd net.onnx --anchor one.npy -o one.npy",
        f"{RADIUS} --counterexamples data.npz",
        f"{ATTACK} --counterexamples data.npz",
        f"{PULLBACK} -o data.npz",
        f"{PULLBACK} --encoder model.py:build -o model.py",
        "report bound.cert -o bound.cert",
        *(f"check --junit {name}" for name in ("certgsvd.toml", "net.onnx", "data.npz", "bound.cert")),
    ],
)
def test_no_output_replaces_an_input(here, refused, no_work, command):
    (here / "link").symlink_to("net.onnx")
    assert "is one of the inputs" in refused(command)


def test_the_gate_does_not_replace_its_baseline(here, refused, no_work):
    (here / "bound.cert").rename("1-net-1.cert")
    config = here / "certgsvd.toml"
    config.write_text(config.read_text().replace("bound.cert", "1-net-1.cert"))
    assert "is one of the inputs" in refused("check --certificates .")


def test_what_is_no_image_is_refused_before_the_work(refused, monkeypatch):
    monkeypatch.setattr(certgsvd, "gsvd", lambda *_, **__: 1 / 0)
    assert "cannot be drawn" in refused("pullback net.onnx data.npz -o out.npz --plot out.png")


def test_two_outputs_need_two_names(refused, no_work):
    assert "two outputs" in refused(f"{RADIUS} -o out --counterexamples ./out")


def test_a_private_file_stays_private(here, run):
    (here / "out.npz").touch(0o600)
    assert run(*f"{PULLBACK} -o out.npz".split()).exit_code == 0
    assert (here / "out.npz").stat().st_mode & 0o777 == 0o600 and len(np.load("out.npz")["x"])


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def full_device():
    require(Path("/dev/full").exists(), "there is no /dev/full")
    return open("/dev/full", "w")


def unbuffered_file():
    """As stdout is under PYTHONUNBUFFERED."""
    return io.TextIOWrapper(open("answer.txt", "wb", buffering=0), "utf-8", write_through=True)


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("opened", [closed_pipe, full_device, unbuffered_file, contextlib.nullcontext])
def test_an_answer_that_cannot_be_printed_is_no_pass(here, opened, form):
    """Closing the stream flushes it, as Python does at its exit, and that must not fail again."""
    with (
        opened() as stream,
        contextlib.redirect_stdout(stream),
        contextlib.redirect_stderr(io.StringIO()) as said,
        room_for(20),
    ):
        status = app(["verify", "bound.cert", "net.onnx", *form], standalone_mode=False)
    assert status == 2 and "cannot print the answer" in said.getvalue()


@pytest.mark.parametrize("opened", [closed_pipe, full_device, contextlib.nullcontext])
def test_a_message_that_cannot_be_printed_keeps_its_status(here, opened):
    with opened() as stream, contextlib.redirect_stderr(stream):
        assert app(["lipschitz", "absent.onnx"], standalone_mode=False) == 2


def test_help_on_a_full_disk():
    with full_device() as full:
        ended = subprocess.run(
            [sys.executable, "-m", "certgsvd", "--help"], stdout=full, stderr=subprocess.PIPE
        )
    assert ended.returncode == 2 and ended.stderr.count(b"\n") == 1


def let_through(stop):
    signal.raise_signal(stop)


def swallowed(stop):
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(stop)


def wrapped(stop):
    try:
        signal.raise_signal(stop)
    except KeyboardInterrupt as interrupt:
        raise RuntimeError("as torch's C++ reports it") from interrupt


# A function that is called while loading, computing or writing, and how the code around it takes a signal.
MOMENTS = {
    "loading": (onnx, "load_model_from_string", let_through),
    "loading, wrapped": (onnx, "load_model_from_string", wrapped),
    "loading, swallowed": (onnx, "load_model_from_string", swallowed),
    "computing": (torch, "no_grad", let_through),
    "writing": (Path, "replace", let_through),
}


@pytest.fixture
def signals():
    """As in a foreground job, whatever started the tests."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("owner", "name", "send"), MOMENTS.values(), ids=MOMENTS)
def test_a_signal_ends_the_run_and_keeps_the_earlier_file(here, run, signals, stop, owner, name, send):
    real, handler = getattr(owner, name), signal.getsignal(stop)
    (here / "out").write_text("earlier")
    before = snapshot(here)
    for command in ("lipschitz net.onnx --effort fast -o out", f"{RADIUS} -o out", "check --junit out"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *arguments: send(stop) or real(*arguments))
            result = run(*command.split())
        assert (result.exit_code, result.stdout) == (128 + stop, "")
        assert result.stderr == f"certgsvd: interrupted by {stop.name}; nothing is proved\n"
        assert snapshot(here) == before and signal.getsignal(stop) is handler


def test_finished_samples_outlive_a_full_disk_and_spoilt_ones_are_redone(here, run, monkeypatch):
    command, worked, work = f"{RADIUS} -o out.cert".split(), [], Job.run
    monkeypatch.setattr(Job, "run", lambda *arguments: worked.append(1) or work(*arguments))

    def fail_at_the_end():
        with monkeypatch.context() as patch:
            patch.setattr(certgsvd.Radii, "save", lambda *_: Path("/dev/null/full").touch())
            assert run(*command).exit_code == 2

    fail_at_the_end()
    (chunk,) = here.glob("out.cert.journal/*/*")
    whole = chunk.read_bytes()
    for spoilt in (whole[:5], whole[:200], whole.replace(b"F64", b"I64"), X.tobytes()):
        chunk.write_bytes(spoilt)
        fail_at_the_end()
        assert chunk.read_bytes() == whole
    assert run(*command).exit_code == 0 and len(worked) == 5
    assert not (here / "out.cert.journal").exists()


def test_the_exit_that_ray_makes_of_sigterm(refused, monkeypatch):
    monkeypatch.setattr(certgsvd, "radius", lambda *_, **__: sys.exit(signal.SIGTERM))
    assert "interrupted by SIGTERM" in refused(RADIUS, 143)


def test_running_out_of_memory_is_no_fault_of_ours(refused, monkeypatch):
    monkeypatch.setattr(certgsvd, "lipschitz", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in refused("lipschitz net.onnx")
