"""Every command on a simulated CUDA device, which needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import cases

ROOT = Path(__file__).resolve().parents[2]

# The most uploads and round trips of each case: about one and a half times what it takes.
LIMITS = {
    "lipschitz": (90, 440),
    "lipschitz on a box": (220, 11_000),
    "lipschitz with pins": (105, 500),
    "gsvd": (75, 740),
    "spectrum": (135, 1_100),
    "gsvd by gains": (30, 140),
    "radius in L2": (70, 460),
    "radius in L∞": (20, 70),
    "radius with slopes": (70, 550),
    "regression": (70, 520),
    "prove": (45, 860),
    "verify a property": (32, 340),
    "range": (130, 2_100),
    "jacobian": (55, 340),
    "lipschitz by splitting": (190, 860),
    "verify a bound": (75, 2_400),
    "verify a GSVD": (40, 190),
    "verify radii": (20, 30),
    "check": (70, 200),
    "harden": (290, 1_500),
    "estimate": (75, 700),
    "bias": (15, 20),
    "pullback": (20, 40),
}
# It widens every result by 2⁻²⁰, which dwarfs a second rounding.
MAY_USE_RECIPROCALS = "certgsvd.core.graph.execution"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.fixture(scope="module")
def report(folder):
    # The simulation is the only GPU that this process may see.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.cuda.simulate", folder]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_every_command_with_a_device_has_a_case():
    assert {line.split()[0] for line in cases.CASES.values()} == cases.commands_with_a_device()


def test_the_simulation_notices_each_kind_of_fault(report):
    events = {kind: sum(places.values()) for kind, places in report["events"]["control"].items()}
    assert events.pop("kernel")
    assert events == {"upload": 1, "reciprocal": 2, "atomic add": 1, "round trip": 1, "failure": 1}


@pytest.mark.parametrize("name", cases.CASES)
def test_a_command_runs_on_the_device_repeatably_and_with_few_transfers(report, name):
    events = report["events"][name]
    assert "failure" not in events, "".join(events["failure"])
    assert events["kernel"]
    assert events.get("atomic add", {}) == events.get("library convolution", {}) == {}
    checking = set(report["checking"]) - {MAY_USE_RECIPROCALS}
    assert [place for place in events.get("reciprocal", {}) if place.split(":")[0] in checking] == []
    for kind, limit in zip(("upload", "round trip"), LIMITS[name], strict=True):
        assert sum(events[kind].values()) <= limit, (kind, events[kind])


@pytest.mark.parametrize("line", cases.verifications())
def test_the_device_s_certificates_verify_on_the_cpu(report, folder, line):
    cases.run(line, folder, "cpu")
