"""Tests the GPU, then times the main jobs on it, on the CPU, and against auto_LiRPA. Under eight minutes.

python benchmarks/gpu.py
python benchmarks/gpu.py --device cpu --small    (a dry run without a GPU)

Prints Markdown. Times are wall-clock seconds, after the same job has run once at the small size. A job
that passes its time limit is stopped. The exit status is 1 if a test or one of our jobs fails.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import platform
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import certgsvd
from certgsvd.core.crown import propagation
from certgsvd.core.crown.region import Region
from certgsvd.core.options import Arithmetic
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.search.auto_lirpa import AutoLirpa
from certgsvd.search.crown.refining import within_budget

ROOT = Path(__file__).resolve().parents[1]
# In seconds: for everything, for the tests, and for one job with its warm-up.
TOTAL_LIMIT, TEST_LIMIT, JOB_LIMIT = 450, 180, 60
TESTS = (
    "tests/cuda/test_gpu.py",
    "tests/radii/test_radius.py",
    "tests/crown/test_auto.py",
    "tests/crown/test_propagation.py",
)
EPS = {"mlp": 0.01, "cnn": 0.002}


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, x):
        return (x + super().forward(x)).relu()


@cache
def problem(name, small):
    """A network and its samples. The MLP is the trained example; the others are seeded and untrained."""
    count = 2 if small else 100
    if name == "mlp":
        x = torch.from_numpy(np.load(ROOT / "examples/fashion_samples.npz")["x"][:count])
        return certgsvd.load(ROOT / "examples/fashion_mlp.onnx"), x
    torch.manual_seed(0)
    side, width = (8, 4) if small else (32, 16 if name == "cnn" else 64)
    layers = [nn.Conv2d(3, width, 4, 2, 1), nn.ReLU()]
    layers += [Residual(width) for _ in range(4 * (name == "resnet"))]
    layers += [nn.Conv2d(width, 2 * width, 4, 2, 1), nn.ReLU(), nn.Flatten()]
    layers += [nn.Linear(2 * width * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, 10)]
    x = torch.rand(count, 3, side, side)
    return certgsvd.trace(nn.Sequential(*layers).eval(), x), x


# Each job prepares a call, which is timed, and which returns the job's result in words.


def lipschitz(effort, name, network, x, device):
    return lambda: f"bound {certgsvd.lipschitz(network, effort=effort, device=device).upper:.4g}"


def verify(name, network, x, device):
    certificate = certgsvd.lipschitz(network, effort="fast", device=device).certificate()
    return lambda: certgsvd.verify(certificate, network, device=device) and "valid"


def gsvd(name, network, x, device):
    return lambda: f"σ₁ {certgsvd.gsvd(network, device=device).sigma[0]:.4g}"


def radius(norm, effort, count, name, network, x, device):
    find = partial(certgsvd.radius, network, x[:count], norm=norm, effort=effort, device=device)
    return lambda: f"mean {find().mean_radius:.4g}"


def crown(ours, name, network, x, device):
    graph, x = network.graph.to(torch.device(device)), x.to(device, torch.float64)
    identity = torch.eye(10, dtype=torch.float64, device=device)
    order = network(x).argsort(1, descending=True).to(device)
    region = Region(x.view(-1, *graph.input.shape), x.new_full((len(x),), EPS[name]), math.inf)
    specs = identity[order[:, :1]] - identity[order[:, 1:]]
    if ours:

        @standard_settings()
        def bound(region, specs):
            problem = propagation.Problem(graph, region, Arithmetic.FLOAT32)
            return propagation.margin_bounds(problem, specs, within_budget(graph))

    else:
        bound = AutoLirpa(graph, optimised=False).margin_bounds
    return lambda: f"{int((bound(region, specs) > 0).all(1).sum())} of {len(x)}"


JOBS = {
    "CROWN, mlp": (partial(crown, True), "mlp"),
    "auto_LiRPA's CROWN, mlp": (partial(crown, False), "mlp"),
    "CROWN, cnn": (partial(crown, True), "cnn"),
    "auto_LiRPA's CROWN, cnn": (partial(crown, False), "cnn"),
    "lipschitz balanced, mlp": (partial(lipschitz, "balanced"), "mlp"),
    "gsvd balanced, mlp": (gsvd, "mlp"),
    "lipschitz balanced, resnet": (partial(lipschitz, "balanced"), "resnet"),
    "verify a fast bound, resnet": (verify, "resnet"),
    "L∞ radius fast, 100 samples, cnn": (partial(radius, "inf", "fast", 100), "cnn"),
    "L2 radius balanced, 10 samples, mlp": (partial(radius, 2, "balanced", 10), "mlp"),
}


def measure(title, device, small):
    """Runs in the worker. Each result comes back to the host, so the device has finished by then."""
    job, name = JOBS[title]
    if not small:
        job(name, *problem(name, True), device)()
    run = job(name, *problem(name, small), device)
    started = time.perf_counter()
    result = run()
    return f"{time.perf_counter() - started:.2f} ({result})"


def column(device, small, deadline):
    """Each job's cell. One worker serves them all, and is replaced when a job has to be stopped."""
    cells, waiting = dict.fromkeys(JOBS, "no time left"), list(JOBS)
    if not importlib.util.find_spec("auto_LiRPA"):
        cells |= {title: "not installed" for title in JOBS if is_peer(title)}
        waiting = [title for title in JOBS if not is_peer(title)]
    while waiting and time.monotonic() < deadline:
        with multiprocessing.get_context("spawn").Pool(1) as worker:
            while waiting and (limit := min(JOB_LIMIT, deadline - time.monotonic())) > 0:
                title = waiting.pop(0)
                print(f"{device}: {title}", file=sys.stderr)
                try:
                    cells[title] = worker.apply_async(measure, (title, device, small)).get(limit)
                except multiprocessing.TimeoutError:
                    cells[title] = f"stopped after {limit:.0f}"
                    break
                except Exception as error:  # noqa: BLE001
                    print(error.__cause__, file=sys.stderr)
                    cells[title] = f"failed: {type(error).__name__}"
                    break
    return cells


def is_peer(title):
    return title.startswith("auto_LiRPA")


def machine(device):
    host = f"{platform.machine()} CPU with {torch.get_num_threads()} threads, torch {torch.__version__}"
    if device == "cpu":
        return host
    card = torch.cuda.get_device_properties(0)
    return f"{card.name} ({card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}); {host}"


def run_tests():
    """Whether they pass, and pytest's last line."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "test_gpu or cuda_agrees", *TESTS]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    try:
        run = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=TEST_LIMIT
        )
    except subprocess.TimeoutExpired:
        return False, f"stopped after {TEST_LIMIT} s"
    print(run.stdout, run.stderr, file=sys.stderr)
    return run.returncode == 0, (run.stdout + run.stderr).strip().splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models and two samples")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device cpu --small is a dry run")
    deadline = time.monotonic() + TOTAL_LIMIT
    print(f"Machine: {machine(options.device)}\n", flush=True)
    passed, summary = run_tests()
    print(f"CUDA tests: {summary}\n", flush=True)
    devices = dict.fromkeys((options.device, "cpu"))
    columns = [column(device, options.small, deadline) for device in devices]
    print("| Job |", " | ".join(f"Seconds on {device}" for device in devices), "|")
    print("|---" * (1 + len(devices)) + "|")
    for title in JOBS:
        print(f"| {title} |", " | ".join(cells[title] for cells in columns), "|")
    failed = any(
        cells[title].startswith("failed") for cells in columns for title in JOBS if not is_peer(title)
    )
    sys.exit(int(failed or not passed))


if __name__ == "__main__":
    main()
