"""The query-only attack against Foolbox's Carlini-Wagner L2, DDN and HopSkipJump, as Markdown tables.

pip install foolbox
python benchmarks/attack.py CORPUS_FOLDER [--models NAME,...] [--samples 100] [--attacks NAME,...]
"""

import argparse
import math
from pathlib import Path

import foolbox
import numpy as np
import torch

import certgsvd
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.frontends.data import read_data

# The data file, and the normalisation that it already has: undoing it puts every attack in pixel units.
MODELS = {
    "mnist_256x2": ("mnist.npz", (0.0,), (1.0,)),
    "cifar_base": ("cifar_oval.npz", (0.485, 0.456, 0.406), (0.225, 0.225, 0.225)),
}
PIXELS = certgsvd.Domain(0, 1)
# Every attack's points move this share further before the replay, so that rounding fails none of them.
NUDGE = 1e-4


class Counted(torch.nn.Module):
    """The imported graph in float32, which is batched and has gradients for Carlini-Wagner."""

    def __init__(self, network):
        super().__init__()
        self.graph, self.queries = network.graph.to(dtype=torch.float32), 0

    def forward(self, x):
        self.queries += len(x)
        return evaluate(self.graph, x)


def ours(model, x, y, **options):
    return certgsvd.guided_attack(model, x, y, domain=PIXELS, **options).counterexamples


def carlini_wagner(model, x, y):
    """Its tanh hardly moves a pixel that is exactly 0 or 1, so images with many of those need long steps."""
    saturated = ((x == 0) | (x == 1)).float().mean() > 0.5
    attack = foolbox.attacks.L2CarliniWagnerAttack(
        binary_search_steps=8,
        steps=400,
        stepsize=0.2 if saturated else 0.01,
        initial_const=1.0,
        abort_early=False,
    )
    return attack.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y)


def ddn(model, x, y):
    return foolbox.attacks.DDNAttack(steps=300).run(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y)


def hop_skip_jump(model, x, y):
    """Starts from the nearest sample of another class. Small batches waste few queries on waiting."""
    starts = x[torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(y[:, None] == y, math.inf).argmin(1)]
    attack, wrapped = foolbox.attacks.HopSkipJumpAttack(steps=24), foolbox.PyTorchModel(model, (0, 1), "cpu")
    parts = zip(x.split(50), y.split(50), starts.split(50), strict=True)
    with torch.no_grad():
        return torch.cat([attack.run(wrapped, a, b, starting_points=start) for a, b, start in parts])


ATTACKS = {
    "guided": ours,
    "unguided": lambda *arguments: ours(*arguments, guided=False),
    "unguided-1000": lambda *arguments: ours(*arguments, guided=False, queries=1000),
    "carlini-wagner": carlini_wagner,
    "ddn": ddn,
    "hop-skip-jump": hop_skip_jump,
}


def correct_samples(corpus, name, count):
    file, mean, std = MODELS[name]
    network = certgsvd.load(corpus / f"{name}.onnx", mean=mean, std=std)
    data = read_data(corpus / file, network.input_shape, limit=count)
    x = (data.x * torch.tensor(std).view(-1, 1, 1) + torch.tensor(mean).view(-1, 1, 1)).view_as(data.x)
    x = x.clamp(0, 1)
    correct = network.original(x).argmax(1) == data.y
    return network, x[correct], data.y[correct]


def stretched(x, points, factor):
    return (x + factor * (points - x)).clamp(0, 1)


def measure(attack, network, x, y):
    """Distances as onnxruntime confirms them, inf for a failure; mean queries; and the points."""
    torch.manual_seed(0)
    model = Counted(network).eval()
    points = stretched(x, attack(model, x, y).detach(), 1 + NUDGE)
    changed = network.original(points).argmax(1) != y
    return (points - x).flatten(1).norm(dim=1).where(changed, math.inf), model.queries / len(x), points


def detector_cells(network, x, points, distances):
    """The AUC of the lift's score and of the margin, for the perturbations as found and doubled."""
    found, cells = distances.isfinite().nonzero()[:, 0], []
    for factor in (1, 2):
        result = certgsvd.detection(network, x, stretched(x, points, factor)[found], found)
        cells += [f"{result.lift.auc:.2f}", f"{result.margin.auc:.2f}"]
    return cells


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--attacks", default=",".join(ATTACKS))
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    headings = ["model", "attack", "success", "median distance", "mean queries"]
    headings += ["lift AUC", "margin AUC", "lift AUC, doubled", "margin AUC, doubled"]
    show(*headings)
    show(*["---"] * len(headings))
    for name in options.models.split(","):
        network, x, y = correct_samples(options.corpus, name, options.samples)
        for attack in options.attacks.split(","):
            distances, queries, points = measure(ATTACKS[attack], network, x, y)
            success, median = f"{int(distances.isfinite().sum())}/{len(x)}", np.median(distances.numpy())
            detector = detector_cells(network, x, points, distances)
            show(name, attack, success, f"{median:.4g}", f"{queries:,.0f}", *detector)


if __name__ == "__main__":
    main()
