"""L2 radii on networks with a small Lipschitz constant, as Markdown tables, in CPU seconds on one thread.

python benchmarks/l2.py accuracy [--older CHECKOUT]   verdicts at the SDP-CROWN paper's radii
python benchmarks/l2.py radii                         mean radii against the attack's
python benchmarks/l2.py many                          10,000 samples
python benchmarks/l2.py constrained                   networks that are 1-Lipschitz by construction

With --older, a checkout of another release answers the same questions, in a process of its own.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import certgsvd

CIFAR_EPS = 24 / 255 / 0.225
MODELS = {
    "mnist_mlp": ("mnist", 1.0),
    "mnist_convsmall": ("mnist", 0.3),
    "cifar10_cnn_c": ("cifar", CIFAR_EPS),
    "cifar10_convsmall": ("cifar", CIFAR_EPS),
}


def timed(run, *arguments, **options):
    started = time.process_time()
    return run(*arguments, **options), time.process_time() - started


def case(name, options):
    data, eps = MODELS[name]
    network = certgsvd.load(options.shared / "corpus" / "l2" / f"{name}.onnx")
    arrays = np.load(options.shared / "corpus" / "l2" / f"{data}.npz")
    x = torch.from_numpy(arrays["x"]).reshape(-1, *network.input_shape)
    return network, x, torch.from_numpy(arrays["y"]), eps


def verdicts(name, options):
    network, x, y, eps = case(name, options)
    radii, seconds = timed(certgsvd.radius, network, x, y, eps=eps, eps_only=True)
    return {
        "certified (%)": 100 * radii.certified_accuracy(eps),
        "unbroken (%)": 100 * float((radii.attack_radius > eps).double().mean()),
        "find (s)": seconds,
        "verify (s)": timed(certgsvd.verify, radii.certificate(), network)[1],
    }


def accuracy(name, options):
    row = verdicts(name, options)
    if options.older:
        command = [sys.executable, __file__, "verdicts", "--models", name, "--shared", options.shared]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(options.older)})
        older = json.loads(printed)
        row |= {"older (%)": older["certified (%)"], "older (s)": older["find (s)"]}
        row["speed-up"] = older["find (s)"] / row["find (s)"]
    return row


def radii(name, options):
    network, x, y, _ = case(name, options)
    found, seconds = timed(certgsvd.radius, network, x, y)
    attack = float(found.attack_radius.mean())
    return {
        "mean radius": found.mean_radius,
        "share of the attack's": found.mean_radius / attack,
        "s": seconds,
    }


def many(name, options):
    """The 200 samples fifty times over, each time with a little noise of its own."""
    network, x, y, eps = case(name, options)
    x = x.repeat(50, *[1] * (x.ndim - 1))
    x.add_(torch.randn(x.shape, generator=torch.Generator().manual_seed(0)), alpha=0.002)
    found, seconds = timed(certgsvd.radius, network, x, y.repeat(50), eps=eps, eps_only=True)
    with tempfile.TemporaryDirectory() as folder:
        found.save(path := Path(folder) / "model.cert")
        size = path.stat().st_size
    return {
        "ms a sample": 1000 * seconds / len(x),
        "MB beyond the samples": (size - x.nbytes) / 1e6,
        "peak GB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def constrained(name, options):
    sys.path.insert(0, str(options.shared / "cases"))
    module = getattr(__import__("constrained"), name)().eval()
    x = torch.rand(1000, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    network = certgsvd.trace(module, x[:1])
    with torch.no_grad():
        forward = min(timed(module, x)[1] for _ in range(3))
    found, seconds = timed(certgsvd.radius, network, x, effort="fast", attack=False)
    exact = certgsvd.radius(network, x, effort="fast", attack=False, arithmetic="real")
    return {
        "bound": certgsvd.lipschitz(network, effort="fast").upper,
        "1,000 radii (s)": seconds,
        "÷ a forward pass": seconds / forward,
        "lost to float32 (%)": 100 * (1 - found.mean_radius / exact.mean_radius),
    }


def main():
    measures = {measure.__name__: measure for measure in (accuracy, radii, many, constrained, verdicts)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--models")
    parser.add_argument("--older", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = ("cpl", "sll", "torchlip") if options.measure == "constrained" else MODELS
    for number, name in enumerate(options.models.split(",") if options.models else names):
        row = measures[options.measure](name, options)
        if options.measure == "verdicts":
            print(json.dumps(row))
            continue
        if not number:
            print("| model |", " | ".join(row), "|\n" + "|---" * (len(row) + 1) + "|")
        print(f"| {name} |", " | ".join(f"{value:.4g}" for value in row.values()), "|", flush=True)


if __name__ == "__main__":
    main()
