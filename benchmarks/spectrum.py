"""Measures the GSVD's two objectives with their witnesses, and the anchored GSVD of the example."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import certgsvd
from certgsvd.analyses.gsvd.spectra import proved_slopes
from certgsvd.frontends.data import read_data

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def mean(slopes: torch.Tensor) -> torch.Tensor:
    return slopes.log().mean(-1).exp()


def objectives(path: Path) -> None:
    network = certgsvd.load(path)
    for objective in ("largest", "volume"):
        started = time.process_time()
        svd = certgsvd.gsvd(network, objective=objective)
        seconds, slopes = time.process_time() - started, proved_slopes(svd)
        gap = np.median(slopes / svd.sigma_witness)
        figures = f"{slopes[0]:.4g} | {mean(slopes):.4g} | {gap:.2f} | {seconds:.1f}"
        print(f"| {path.stem} | `{objective}` | {figures} |", *svd.notes, flush=True)


def near_samples(count: int) -> None:
    network = certgsvd.load(EXAMPLES / "fashion_mlp.onnx")
    x = read_data(EXAMPLES / "fashion_samples.npz", network.input_shape, limit=count).x
    found = certgsvd.spectra(network, x, [1e-4, 0.1])
    for objective in ("largest", "volume"):
        balls = (certgsvd.Domain(center=sample, within=0.1) for sample in x)
        local = [certgsvd.gsvd(network, domain=ball, objective=objective, witnesses=False) for ball in balls]
        print(f"all pairs at 0.1, {objective}: {mean(torch.cat(list(map(proved_slopes, local)))):.3f}")
    print(f"anchored at 0.1: {mean(found.slopes[:, 1].flatten()):.3f}")
    print(f"its witnesses: {mean(found.sigma_witness[:, 1].flatten()):.3f}")
    print(f"the Jacobian: {mean(found.jacobian.flatten()):.3f}")
    print(f"anchored at 1e-4, most over the Jacobian: {(found.slopes[:, 0] / found.jacobian).max():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", help="ONNX files, beside the example")
    parser.add_argument("--samples", type=int, default=20, help="anchors of the example")
    arguments = parser.parse_args()
    if arguments.samples:
        near_samples(arguments.samples)
    print("| Model | Objective | Largest | Geometric mean | Median over its witness | CPU s |")
    for path in (EXAMPLES / "fashion_mlp.onnx", *arguments.models):
        objectives(path)


if __name__ == "__main__":
    main()
