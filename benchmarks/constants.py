"""Lipschitz brackets by splitting, as Markdown tables, in CPU seconds on one thread.

python benchmarks/constants.py exact      against published exact constants
python benchmarks/constants.py local      at the default gap of each effort
python benchmarks/constants.py curves     in L∞ against time, beside interval products of the Jacobian

auto_LiRPA 0.3 has no bound on a Jacobian, so the peer is written here: interval arithmetic for the neurons,
interval products for the Jacobian, and best-first bisection of the box. It has no rounding control.
"""

import argparse
import json
import math
import runpy
import time
from pathlib import Path

import safetensors.torch
import torch

import certgsvd
from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.graph import walk_to_output

ROOT = Path(__file__).resolve().parents[1]
GAPS = (1000, 10, 1, 0.1, 0.01)
PEER_BATCH = 512


def timed(run, *arguments, **options):
    started = time.process_time()
    return run(*arguments, **options), time.process_time() - started


def exact_cases(shared):
    folder = shared / "corpus" / "exact"
    for name, case in json.loads((folder / "exact.json").read_text()).items():
        yield name, certgsvd.load(folder / f"{name}.onnx"), certgsvd.Domain(*case["box"] or ()), case["exact"]


def local_cases(shared):
    acas = certgsvd.load(shared / "corpus" / "acasxu_1_1.onnx")
    yield (
        "acasxu_1_1",
        acas,
        certgsvd.read_vnnlib(shared / "corpus" / "acasxu_prop_1.vnnlib", acas.input_shape),
    )
    made = runpy.run_path(str(shared / "cases" / "regional.py"))
    yield "two_inputs", certgsvd.trace(made["two_inputs"](), torch.zeros(1, 2)), certgsvd.Domain(0, 1)
    controller = made["controller"]()
    controller.load_state_dict(safetensors.torch.load_file(shared / "cases" / "controller.safetensors"))
    yield "controller", certgsvd.trace(controller, torch.zeros(1, 4)), certgsvd.Domain(-1, 1)


def bracket_cells(network, **options):
    bound, seconds = timed(certgsvd.lipschitz, network, **options)
    checking = timed(certgsvd.verify, bound.certificate(), network)[1]
    return f"{bound.lower:.7g} | {bound.upper:.7g} | {bound.leaves:,} | {seconds:.1f} | {checking:.1f}"


def exact(options):
    print("| Model | Norm | Published | Lower | Upper | Pieces | Find | Verify |\n|---|---|" + "--:|" * 6)
    for name, network, domain, constants in exact_cases(options.shared):
        for norm, constant in constants.items():
            cells = bracket_cells(network, domain=domain, norm=norm, effort="thorough", gap=0.001)
            print(f"| {name} | {norm} | {constant} | {cells} |", flush=True)


def local(options):
    print("| Model | Effort | Lower | Upper | Pieces | Find | Verify |\n|---|---|" + "--:|" * 5)
    for name, network, domain in local_cases(options.shared):
        for effort in ("fast", "balanced", "thorough"):
            print(
                f"| {name} | {effort} | {bracket_cells(network, domain=domain, effort=effort)} |", flush=True
            )


def interval_products(graph, low, high):
    """For flat boxes (B, n), bounds on the L∞ constant. A state is middles and radii of values and J."""

    def through_linear(node, *states):
        middles, radii, slopes, spreads = zip(*states, strict=True)
        unsigned = linear.absolute(node)
        values = linear.apply(node, *middles), linear.forward(unsigned, *radii)
        return *values, linear.forward(node, *slopes), linear.forward(unsigned, *spreads)

    def through_curve(node, state):
        middle, radius, slope, spread = state
        bottom, top = activations.image(node.op, middle - radius, middle + radius)
        ends = [
            end.repeat_interleave(count, 0)
            for end in activations.slopes(node.op, middle - radius, middle + radius)
        ]
        corners = torch.stack([end * own for end in ends for own in (slope - spread, slope + spread)])
        least, most = corners.aminmax(dim=0)
        return (top + bottom) / 2, (top - bottom) / 2, (most + least) / 2, (most - least) / 2

    count, shape = low.shape[1], (-1, *graph.input.shape)
    axes = torch.eye(count).repeat(len(low), 1).view(shape)
    start = ((high + low) / 2).view(shape), ((high - low) / 2).view(shape), axes, 0 * axes
    rules = dict.fromkeys(ops.LINEAR, through_linear) | {ops.Activation: through_curve}
    _, _, slope, spread = walk_to_output(graph, rules, start)
    return (slope.abs() + spread).reshape(len(low), count, -1).sum(1).amax(1)


def peer_curve(network, domain, seconds):
    """Times and bounds. Each round halves the worst boxes across their relatively widest input."""
    started, graph, domain = (
        time.process_time(),
        network.graph.to(dtype=torch.float32),
        domain.fitted(network.input_shape),
    )
    low, high = (end.float().view(1, -1) for end in (domain.low, domain.high))
    bounds, widths, curve = interval_products(graph, low, high), high - low, []
    while (now := time.process_time() - started) < seconds:
        curve.append((now, float(bounds.max())))
        worst = bounds.topk(min(max(PEER_BATCH, len(bounds) // 32), len(bounds))).indices
        cut = torch.eye(low.shape[1], dtype=torch.bool)[((high[worst] - low[worst]) / widths).argmax(1)]
        middle, count = (low[worst] + high[worst]) / 2, len(worst)
        lows = torch.cat([low[worst], middle.where(cut, low[worst])])
        highs = torch.cat([middle.where(cut, high[worst]), high[worst]])
        groups = zip(lows.split(PEER_BATCH), highs.split(PEER_BATCH), strict=True)
        found = torch.cat([interval_products(graph, *group) for group in groups])
        high[worst], bounds[worst] = highs[:count], found[:count]
        low, high, bounds = (
            torch.cat([old, new[count:]]) for old, new in ((low, lows), (high, highs), (bounds, found))
        )
    return curve


def curves(options):
    from matplotlib.figure import Figure

    cases = [
        *local_cases(options.shared),
        *(c[:3] for c in exact_cases(options.shared) if c[0] == "sd_30_30_30"),
    ]
    figure = Figure(figsize=(3.2 * len(cases), 3.6), layout="constrained")
    print(
        "| Model | Peer's bound | Peer's time | Our time to it | Our bound | Our time |\n|---|" + "--:|" * 5
    )
    for panel, (name, network, domain) in zip(figure.subplots(1, len(cases)), cases, strict=True):
        asked = {"domain": domain, "norm": "inf", "effort": "fast", "timeout": 600}
        peer = peer_curve(network, domain, options.seconds)
        runs = [timed(certgsvd.lipschitz, network, gap=gap, **asked) for gap in options.gaps]
        final = peer[-1][1] * 1.001
        reached = next(now for now, bound in peer if bound <= final)
        matched, seconds = timed(certgsvd.lipschitz, network, limit=final, **asked)
        seconds = seconds if matched.upper <= final else math.inf
        ours = f"{seconds:.1f} | {runs[-1][0].upper:.6g} | {runs[-1][1]:.1f}"
        print(f"| {name} | {peer[-1][1]:.6g} | {reached:.1f} | {ours} |", flush=True)
        times = [seconds for _, seconds in runs]
        panel.plot(*zip(*peer, strict=True), color="#7c8594", label="interval products, bisected")
        panel.plot(
            times, [bound.upper for bound, _ in runs], "o", color="#1f5fbf", label="certgsvd, proved bound"
        )
        panel.plot(times, [bound.lower for bound, _ in runs], "+", color="#d9640f", label="certgsvd, witness")
        panel.set(
            xscale="log",
            yscale="log",
            xlabel="CPU seconds",
            title=name,
            xlim=(0.01, 2 * max(options.seconds, *times)),
        )
    figure.axes[0].set_ylabel("L∞ Lipschitz constant")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(options.picture, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    tables = {table.__name__: table for table in (exact, local, curves)}
    parser.add_argument("table", choices=tables)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs" / "images" / "bracket_against_time.png")
    parser.add_argument("--seconds", type=float, default=30, help="for the peer, on each model")
    parser.add_argument("--gaps", type=float, nargs="+", default=GAPS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tables[options.table](options)


if __name__ == "__main__":
    main()
