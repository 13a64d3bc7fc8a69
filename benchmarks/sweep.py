"""Each analysis at default effort, through Python, the command line and the gate, in CPU seconds.

python benchmarks/sweep.py [--models small large] [--features radius prove] [--seed 0]

The models are trained here on random labels of a random teacher, so that another seed gives new inputs.
The command line and the gate are whole processes. The row `import torch` is their floor.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import certgsvd

SAMPLES, EPS = 16, 0.002
MODELS = {
    "small": (
        (6,),
        lambda: [nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4)],
    ),
    "large": (
        (3, 16, 16),
        lambda: [
            *(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 100), nn.ReLU(), nn.Linear(100, 10)),
        ],
    ),
}
BOX = "--vnnlib robust.vnnlib"
# For each: the call in Python, the command, and the gate's requirement if there is one.
FEATURES = {
    "lipschitz": (lambda net, *_: certgsvd.lipschitz(net), "lipschitz m.onnx", "max_lipschitz = 1e3"),
    "gsvd": (lambda net, *_: certgsvd.gsvd(net), "gsvd m.onnx", None),
    "radius": (
        lambda net, x, y, _: certgsvd.radius(net, x, y),
        "radius m.onnx data.npz",
        "min_certified = 0.5, eps = 0.02",
    ),
    "radius in L∞": (
        lambda net, x, y, _: certgsvd.radius(net, x, y, norm="inf"),
        "radius m.onnx data.npz --norm inf",
        f'min_certified = 0.5, eps = {EPS}, norm = "inf"',
    ),
    "prove": (
        lambda net, *_: certgsvd.prove(net, "robust.vnnlib"),
        "prove m.onnx robust.vnnlib",
        'property = "robust.vnnlib"',
    ),
    "range": (
        lambda net, x, y, box: certgsvd.output_range(net, domain=box),
        f"range m.onnx {BOX}",
        "output_range = [-100, 100]",
    ),
    "jacobian": (
        lambda net, x, y, box: certgsvd.jacobian(net, domain=box),
        f"jacobian m.onnx {BOX}",
        'monotone = "increasing", inputs = [0], outputs = [0]',
    ),
    "verify": (lambda net, *_: certgsvd.verify("m.cert", net), "verify m.cert m.onnx", None),
    "report": (lambda *_: certgsvd.report("m.cert", "m.html"), "report m.cert -o m.html", None),
}


def trained(shape, layers):
    module, x = nn.Sequential(*layers()), torch.rand(2048, *shape)
    y = ((x.flatten(1) - 0.5) @ torch.randn(x[0].numel(), module[-1].out_features)).argmax(1)
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    for rows in torch.randint(len(x), (300, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimizer.step()
    return module.eval(), x[:SAMPLES], module(x[:SAMPLES]).argmax(1)


def write_property(x, label, outputs):
    lines = [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for i, value in enumerate(x.flatten().tolist()):
        lines.append(f"(declare-const X_{i} Real) (assert (<= {value - EPS} X_{i} {value + EPS}))")
    rivals = " ".join(f"(>= Y_{j} Y_{label})" for j in range(outputs) if j != label)
    Path("robust.vnnlib").write_text("\n".join([*lines, f"(assert (or {rivals}))"]))


def seconds(run, *arguments):
    started = sum(os.times()[:4])
    run(*arguments)
    return f"{sum(os.times()[:4]) - started:.1f}"


def python(line):
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(f"{line}: {done.stdout}{done.stderr}")


def gate(requirement):
    domain = 'vnnlib = "robust.vnnlib"' if requirement.startswith(("output_range", "monotone")) else ""
    model = f'[models.m]\nmodel = "m.onnx"\ndata = "data.npz"\n{domain}\n'
    Path("certgsvd.toml").write_text(f"{model}require = [{{ {requirement} }}]\n")
    python("-m certgsvd check")


def measure(name, features):
    module, x, y = trained(*MODELS[name])
    torch.onnx.export(module, (x[:1],), "m.onnx", verbose=False)
    np.savez("data.npz", x=x, y=y)
    write_property(x[0], int(y[0]), module[-1].out_features)
    net = certgsvd.load("m.onnx")
    certgsvd.lipschitz(net, effort="fast").save("m.cert")
    box = certgsvd.read_vnnlib("robust.vnnlib", net.input_shape)
    for feature in features:
        call, command, requirement = FEATURES[feature]
        cells = seconds(call, net, x, y, box), seconds(python, f"-m certgsvd {command}")
        print(
            "|", " | ".join([name, feature, *cells, seconds(gate, requirement) if requirement else ""]), "|"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Model | Feature | Python | Command line | Gate |\n|---|---|---|---|---|")
    print("| | `import torch` | |", seconds(python, "-m torch.version"), "| |")
    for name in options.models:
        torch.manual_seed(options.seed)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            measure(name, options.features)


if __name__ == "__main__":
    main()
