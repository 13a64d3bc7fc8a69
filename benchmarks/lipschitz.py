"""Lipschitz bounds against time on dense models: ours, eclipse-nn's, and the SDP through cvxpy.

python benchmarks/lipschitz.py [FOLDER]

Needs eclipse-nn and matplotlib. Our times cover block rules, the search and the checking pass, but
neither loading nor the witness. eclipse-nn's bounds are plain floating-point results.
"""

import argparse
import math
import multiprocessing
import time
from dataclasses import dataclass
from pathlib import Path

import eclipse_nn
import matplotlib.pyplot as plt
import torch

import certgsvd
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.options import silent
from certgsvd.options import Effort, Method
from certgsvd.search.ellipsoids.ascent import forward
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound

ROOT = Path(__file__).resolve().parents[1]
MODELS = ("acasxu_1_1", "mnist_256x2", "mnist_256x4", "mnist_sigmoid_6x200")
SDP_MODEL = "acasxu_1_1"
# Runs shorter than this many seconds are repeated, and the quickest counts.
SHORT, REPEATS = 1.0, 3
STYLES = {
    "block rules": ("s", "gray", 8),
    "ECLipsE-Fast": ("v", "tab:orange", 8),
    "ECLipsE": ("^", "tab:red", 8),
    "fast": ("o", "lightskyblue", 13),
    "balanced": ("o", "tab:blue", 8),
    "thorough": ("o", "navy", 8),
    "SDP (cvxpy)": ("D", "tab:green", 8),
}


@dataclass(frozen=True)
class Run:
    bound: float
    cpu: float
    wall: float


def timed(function, *arguments):
    def once():
        cpu, wall = time.process_time(), time.perf_counter()
        return Run(float(function(*arguments)), time.process_time() - cpu, time.perf_counter() - wall)

    runs = [once()]
    runs += [once() for _ in range(REPEATS - 1) if runs[0].cpu < SHORT]
    return min(runs, key=lambda run: run.cpu)


def ours(graph, method, effort=Effort.BALANCED):
    proof, notes = upper_bound(graph, block_bounds(graph, {}), {}, method, effort, 0, silent)
    if notes:
        raise RuntimeError(f"{method} fell back: {notes}")
    return proof.upper


def as_layers(graph):
    """A plain MLP as eclipse-nn takes it: merged weights, and each activation's least and largest slope."""
    weights, least, most = [], [], []

    def identity(node):
        return torch.eye(node.size, dtype=torch.float64).view(-1, *node.shape)

    def cut(node, z):
        weights.append(z.flatten(1).T)
        least.append(float((node.op.center - node.op.radius).min()))
        most.append(float((node.op.center + node.op.radius).max()))
        return identity(node)

    relaxed = relax(graph, Section(0, 0, graph.output.index), {}).graph
    weights.append(forward(relaxed, identity(relaxed.input), cut).flatten(1).T)
    return weights, least, most


def eclipse(*layers):
    bound, status = eclipse_nn.ECLipsE(*layers)
    if status:
        raise FloatingPointError
    return bound


def patiently(seconds, function, *arguments):
    """The run, in a process of its own, or the reason why there is none."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(time.process_time)
        try:
            return pool.apply_async(timed, (function, *arguments)).get(seconds)
        except multiprocessing.TimeoutError:
            return f"not done in {seconds:g} s"
        except FloatingPointError:
            return "reports a numerical failure"


def measure(path, patience, with_sdp):
    graph = certgsvd.load(path).graph
    layers = as_layers(graph)
    yield "block rules", timed(ours, graph, Method.BLOCKS)
    yield "ECLipsE-Fast", timed(eclipse_nn.ECLipsE_Fast, *layers)
    yield "ECLipsE", patiently(patience, eclipse, *layers)
    for effort in Effort:
        yield str(effort), timed(ours, graph, Method.ELLIPSOID, effort)
    if with_sdp:
        yield "SDP (cvxpy)", timed(ours, graph, Method.SDP)


def speedup(runs):
    sdp = runs["SDP (cvxpy)"]
    close = [effort for effort in Effort if runs[effort].bound <= 1.01 * sdp.bound]
    if not close:
        return "No effort comes within 1% of the SDP."
    effort = min(close, key=lambda effort: runs[effort].cpu)
    run = runs[effort]
    return (
        f"On {SDP_MODEL}, effort {effort} is {run.bound / sdp.bound - 1:+.3%} from the SDP's bound, "
        f"{sdp.cpu / run.cpu:.0f} times sooner in CPU time and {sdp.wall / run.wall:.0f} in wall time."
    )


def plot(results, path):
    figure, panels = plt.subplots(
        1, len(results), figsize=(3.2 * len(results), 3.8), sharex=True, layout="constrained"
    )
    handles = {}
    for panel, (model, runs) in zip(panels, results.items(), strict=True):
        best = min(run.bound for run in runs.values())
        for name, run in runs.items():
            marker, color, size = STYLES[name]
            label = f"certgsvd {name}" if name in list(Effort) else name
            (handles[label],) = panel.plot(run.cpu, run.bound / best, marker, color=color, markersize=size)
        panel.axhline(1, color="lightgray", zorder=0)
        panel.set(xscale="log", yscale="log", xlabel="CPU seconds", title=model)
        low, high = panel.get_ylim()
        ticks = [tick for tick in (1, 2, 3, 5, 10, 30, 100, 300, 1000) if low <= tick <= high]
        panel.set_yticks(ticks, [f"{tick}×" for tick in ticks])
        panel.set_yticks([], minor=True)
    panels[0].set_ylabel("bound / best bound (lower is tighter)")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT.parent / "shared" / "corpus")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs" / "images" / "bound_against_time.png")
    parser.add_argument("--patience", type=float, default=120, help="seconds that ECLipsE gets per model")
    options = parser.parse_args()
    paths = [options.folder / f"{model}.onnx" for model in MODELS]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{options.folder} lacks {', '.join(missing)}")
    print(f"Threads: {torch.get_num_threads()}\n")
    print("| Model | Method | Bound | CPU s | Wall s |\n|---|---|--:|--:|--:|")
    results = {model: {} for model in MODELS}
    for model, path in zip(MODELS, paths, strict=True):
        for name, run in measure(path, options.patience, with_sdp=model == SDP_MODEL):
            cells = f"{run} | |"
            if isinstance(run, Run):
                results[model][name] = run
                cells = f"{math.ceil(10 * run.bound) / 10:,.1f} | {run.cpu:.3g} | {run.wall:.3g}"
            print(f"| {model} | {name} | {cells} |", flush=True)
    print(f"\n{speedup(results[SDP_MODEL])}")
    plot(results, options.picture)


if __name__ == "__main__":
    main()
