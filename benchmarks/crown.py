"""Our checked CROWN against auto_LiRPA's CROWN at its best setting, at a fixed L∞ eps.

python benchmarks/crown.py [CORPUS] [--device cuda] [--threads N] [--memory-cap GB] [--models NAME ...]

Both get those of 100 samples that are classified correctly. Each measurement has a process of its own. Times
leave out loading, building and one warm-up sample. They are CPU seconds on the CPU, and wall-clock seconds on
CUDA. Needs Linux.
"""

import argparse
import itertools
import math
import multiprocessing
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import certgsvd
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.ops import Conv
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.query import Query
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.search.auto_lirpa import AutoLirpa, compatibility
from certgsvd.search.radii.outputs import usual_rule
from certgsvd.search.radii.search import Search

# Each model's samples, and an eps at which CROWN certifies about half of them.
MODELS = {
    "mnist_256x4": ("mnist.npz", 0.017),
    "cifar_base": ("cifar_oval.npz", 0.038),
    "cifar_resnet_2b": ("cifar_resnet.npz", 0.0175),
}
PEER_BATCHES = (1, 4, 20, 100)
GB = 2**30


@dataclass(frozen=True)
class Measurement:
    certified: int
    seconds: float
    peak_gb: float


def certifier(graph, eps, setting=None):
    """Counts the samples that hold at eps: as `radius --effort fast` does by CROWN, or by auto_LiRPA."""
    query = Query(Classifier.of(graph, usual_rule(graph), Arithmetic.FLOAT32), math.inf, EVERYWHERE, None)

    @standard_settings()
    @torch.no_grad()
    def ours(x, y):
        search = Search(query, x, y, eps)
        search.by_crown(beyond_eps=False)
        return int((search.best.radii >= eps).sum())

    def peer(x, y):
        margins = engine.margin_bounds(
            query.region(x, x.new_full((len(x),), eps)), query.classifier.margins(y)
        )
        return int((margins > 0).all(1).sum())

    engine = setting and AutoLirpa(graph, optimised=False, conv_mode=setting[0], chunk=setting[1])
    return peer if engine else ours


def measure(options, name, setting=None, repeats=1):
    """Ours, or with a (conv_mode, batch) setting auto_LiRPA's. Runs in the child."""
    device, (file, eps) = torch.device(options.device), MODELS[name]
    torch.set_num_threads(options.threads)
    graph = certgsvd.load(options.corpus / f"{name}.onnx").graph.to(device)
    data = np.load(options.corpus / file)
    x, y = (torch.from_numpy(np.concatenate([data[key]] * repeats)).to(device) for key in "xy")
    count = certifier(graph, eps, setting)
    x = x.double().reshape(-1, *graph.input.shape)
    correct = evaluate(graph, x).argmax(1) == y
    x, y = x[correct], y[correct]
    if device.type == "cpu":
        # Unlike the address space, the data segment leaves out torch's huge mapped libraries.
        resource.setrlimit(resource.RLIMIT_DATA, (int(options.memory_cap * GB),) * 2)
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    count(x[:1], y[:1])
    started = clock()
    certified = count(x, y)
    return Measurement(certified, clock() - started, peak_memory(device) / GB)


def peak_memory(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would count the parent's peak too.
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def in_child(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def peer_runs(options, name):
    """auto_LiRPA at each setting; None where it fails."""
    graph = certgsvd.load(options.corpus / f"{name}.onnx").graph
    has_conv = any(isinstance(node.op, Conv) for node in graph.nodes)
    runs = {}
    for setting in itertools.product(("patches", "matrix") if has_conv else ("matrix",), options.batches):
        try:
            runs[setting] = outcome = in_child(options, name, setting)
        except (InputError, BrokenProcessPool) as error:
            runs[setting], outcome = None, error
        print(name, setting, outcome, file=sys.stderr)
    return runs


def comparison(name, ours, runs):
    finished = {setting: run for setting, run in runs.items() if run}
    failed = "; ".join(f"{mode}, {batch}" for (mode, batch), run in runs.items() if not run) or "none"
    if not finished:
        return [
            name,
            MODELS[name][1],
            ours.certified,
            f"{ours.seconds:.2f}",
            "",
            f"{ours.peak_gb:.2f}",
            "",
            failed,
        ]
    (mode, batch), peer = min(finished.items(), key=lambda item: item[1].seconds)
    return [
        name,
        MODELS[name][1],
        f"{ours.certified} / {peer.certified}",
        f"{ours.seconds:.2f} / {peer.seconds:.2f}",
        f"{peer.seconds / ours.seconds:.1f}",
        f"{ours.peak_gb:.2f} / {peer.peak_gb:.2f}",
        f"{mode}, {batch}",
        failed,
    ]


def scaling(name, ours, tenfold):
    ratio = tenfold.seconds / ours.seconds
    return [name, tenfold.certified, f"{tenfold.seconds:.2f}", f"{ratio:.1f}", f"{tenfold.peak_gb:.2f}"]


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    parser.add_argument("corpus", nargs="?", type=Path, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--memory-cap", type=float, default=7.0, help="GB for each process, on the CPU")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=PEER_BATCHES, help="auto_LiRPA's to try")
    # An idle thread spins, which CPU seconds would count as work.
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    compatibility.load()
    compared, scaled = [], []
    for name in options.models:
        ours = in_child(options, name)
        print(name, "ours", ours, file=sys.stderr)
        compared.append(comparison(name, ours, peer_runs(options, name)))
        scaled.append(scaling(name, ours, in_child(options, name, None, 10)))
    place = torch.cuda.get_device_name() if options.device == "cuda" else f"{options.threads} thread(s)"
    print_table(
        f"100 samples on {place}, ours / auto_LiRPA; its settings are conv_mode and batch size",
        ["Model", "eps", "Certified", "Seconds", "Speed-up", "Peak GB", "Its best setting", "It fails at"],
        compared,
    )
    header = ["Model", "Certified", "Seconds", "× the time of 100", "Peak GB"]
    print_table("Ours on 1,000 samples (the 100, ten times)", header, scaled)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
