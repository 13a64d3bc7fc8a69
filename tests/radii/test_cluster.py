import contextlib
import dataclasses
import importlib.util
import select
import socket

import pytest
import torch

import certgsvd
from certgsvd.core.radii import query
from certgsvd.runs import connection
from certgsvd.runs.journal import Journal
from tests.conftest import require
from tests.nets import mlp, random_layers
from tests.prove import cases


@pytest.fixture(scope="module")
def proxy():
    """A private Ray instance, and a socket that any web request of its processes would reach."""
    require(importlib.util.find_spec("ray"), "ray is not installed")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setenv("OMP_NUM_THREADS", "1")
        with connection.connected("local", cpus=2):
            yield server


@pytest.fixture
def task(monkeypatch):
    monkeypatch.setitem(query.CHUNK_SAMPLES, "cpu", 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield mlp(*random_layers(3, 6, 6, 3)), torch.randn(6, 3, dtype=torch.float64)
    torch.set_num_threads(threads)


def own_processes():
    """This process's descendants. Ray brings psutil along."""
    import psutil

    return [child for child in psutil.Process().children(recursive=True) if child.status() != "zombie"]


def test_a_killed_worker_changes_nothing(proxy, task, tmp_path):
    (network, x), killed = task, []

    def original(points):
        # A worker is waiting for this answer, in the middle of its chunk.
        if not killed:
            killed.append(
                next(child for child in own_processes() if "ray::_work" in "".join(child.cmdline()))
            )
            killed[0].kill()
        return network.original(points)

    options = {"effort": "fast", "device": "cpu", "domain": certgsvd.Domain(-9, 9)}
    spread = certgsvd.radius(
        dataclasses.replace(network, original=original), x, ray="local", journal=tmp_path, **options
    )
    alone = certgsvd.radius(network, x, **options)
    assert killed and spread.certificate().document.seal == alone.certificate().document.seal
    certgsvd.radius(network, x, journal=(journal := Journal(tmp_path)), **options)
    assert journal.resumed == len(x)


def test_enough_stops_at_the_same_chunk(proxy, task):
    options = {"effort": "fast", "device": "cpu", "enough": lambda found: True}
    spread, alone = (certgsvd.radius(*task, ray=ray, **options) for ray in ("local", None))
    assert len(spread.radius) == 2 and torch.equal(spread.radius, alone.radius)


def test_workers_share_a_property_s_clauses(proxy, tmp_path, monkeypatch):
    from certgsvd.runs import clauses

    cases.fill(tmp_path)
    network, options = certgsvd.load(tmp_path / "triangle.onnx"), {"ray": "local", "device": "cpu"}
    proof = certgsvd.prove(network, tmp_path / "true.vnnlib", timeout=1e6, **options)
    assert proof.verdict == "proved" and len(proof.trees) >= 2
    certgsvd.verify(proof.certificate(), network)
    # What a worker says counts only once its trees have passed the check here.
    monkeypatch.setattr(clauses, "check_tree", lambda *_: torch.tensor([0]))
    assert (
        certgsvd.prove(network, tmp_path / "true.vnnlib", arithmetic="real", **options).verdict == "unknown"
    )
    x = certgsvd.prove(network, tmp_path / "false.vnnlib", **options).counterexample
    assert cases.triangle(x.tolist())[0] <= -1.5


def test_the_local_instance_stays_on_loopback(proxy):
    import psutil

    ends = []
    for child in own_processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray retires idle workers.
            ends += [end.ip for link in child.net_connections() for end in (link.laddr, link.raddr) if end]
    assert ends and set(ends) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)


def test_a_missing_package_gets_a_hint(task, monkeypatch):
    monkeypatch.setitem(connection.sys.modules, "ray", None)
    with pytest.raises(certgsvd.InputError, match="pip install ray"):
        certgsvd.radius(*task, ray="local")
