"""Training against the bound, on Fashion-MNIST at L2 radius 0.5. Times are CPU seconds.

weights    short runs for each loss weight, judged on 5,000 images that are split off the training set
compare    full runs, judged on the 10,000 test images
step       the cost of a step
residual   a plainly trained residual CNN with BatchNorm, before and after `harden`
resnet18   a short hardening of timm's ResNet-18, and the cost of a step there
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

import fashion_cnns
import torch
import torch.nn.functional as F
from torch import nn

import certgsvd
from certgsvd.core.options import silent
from certgsvd.training.hardening import schedule_for
from certgsvd.training.loop import epochs, equal_batches
from certgsvd.training.objectives import RAMP

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import fashion_mnist

EPS, BATCH, RATE, VALIDATION = 0.5, 256, 1e-2, 5000
EXAMPLE = torch.zeros(1, 1, 28, 28)
# From `weights`. That of torchlip is not tuned.
BEST = {"sdp": 1.0, "product": 0.5, "torchlip": 1.0}
# A 1-Lipschitz net cannot choose the scale of its logits, as the others do.
TORCHLIP_SCALE = 2.0


class ProductOfNorms:
    """The product of the layers' operator norms, by one step of power iteration for each."""

    def __init__(self, net):
        self.vectors, x = {}, EXAMPLE
        for layer in net:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                self.vectors[layer] = torch.randn_like(x)
            x = layer(x)

    def __call__(self):
        norms = []
        for layer, vector in self.vectors.items():
            vector = (vector / vector.norm()).requires_grad_()
            if isinstance(layer, nn.Linear):
                norms.append(F.linear(vector, layer.weight).norm())
            else:
                norms.append(F.conv2d(vector, layer.weight, None, layer.stride, layer.padding).norm())
            (self.vectors[layer],) = torch.autograd.grad(norms[-1], vector, retain_graph=True)
        return math.prod(norms)


def torchlip_net():
    from deel import torchlip

    return torchlip.Sequential(
        *(torchlip.SpectralConv2d(1, 16, 4, 2, 1), torchlip.GroupSort2()),
        *(torchlip.SpectralConv2d(16, 32, 4, 2, 1), torchlip.GroupSort2(), nn.Flatten()),
        *(torchlip.SpectralLinear(32 * 7 * 7, 128), torchlip.GroupSort2()),
        *(torchlip.SpectralLinear(128, 128), torchlip.GroupSort2(), torchlip.SpectralLinear(128, 10)),
    )


def model_and_constant(method):
    if method == "torchlip":
        return torchlip_net(), lambda: 1.0
    net = fashion_cnns.convnet()
    return net, ProductOfNorms(net) if method == "product" else certgsvd.LipschitzEstimate(net, EXAMPLE)


def trained(method, weight, x, y, count, seed):
    """With the schedule and the ramp of `harden`. Also the last constant that training saw, and its time."""
    torch.manual_seed(seed)
    net, constant = model_and_constant(method)
    parts, scale = math.ceil(len(x) / BATCH), TORCHLIP_SCALE if method == "torchlip" else 1.0
    seen = [None]

    def loss(rows, done):
        logits, seen[0] = net(x[rows]), constant()
        return certgsvd.margin_loss(
            scale * logits, y[rows], scale * seen[0], weight * EPS * min(done / RAMP, 1)
        )

    def batches():
        return equal_batches(torch.randperm(len(x)), BATCH)

    start = time.process_time()
    list(epochs(net, loss, batches, parts, schedule_for(count, BATCH, RATE, seed), silent))
    seconds = time.process_time() - start
    net = net.vanilla_export() if method == "torchlip" else net
    return certgsvd.trace(net.eval(), EXAMPLE), torch.as_tensor(seen[0]).item(), seconds


def certified(network, x, y):
    radii = certgsvd.radius(network, x, y, eps=EPS, eps_only=True, attack=False, global_only=True)
    return 100 * radii.accuracy, 100 * radii.certified_accuracy(EPS)


def by_constants(network, x, y):
    """A quick stand-in for `certified`: margins over their proved constants, with no regard to rounding."""
    logits, constants = network.original(x), certgsvd.lipschitz(network, effort="fast").margin_constants
    margins = logits.gather(1, y[:, None]) - logits
    return [100 * float((margins >= eps * constants[y]).all(1).double().mean()) for eps in (0, EPS)]


def weights(options):
    x, y = fashion_mnist.load("train", options.data)
    print("| Against | Weight | Clean | Certified by constants |")
    for method in options.methods:
        for weight in options.weights:
            network, _, _ = trained(method, weight, x[:-VALIDATION], y[:-VALIDATION], options.epochs or 2, 0)
            clean, proved = by_constants(network, x[-VALIDATION:], y[-VALIDATION:])
            print(f"| {method} | {weight} | {clean:.2f} | {proved:.2f} |", flush=True)


def compare(options):
    (x, y), test = (fashion_mnist.load(split, options.data) for split in ("train", "test"))
    print("| Against | Seed | Clean | Certified | Training's constant | Proved bound | Witness | Training |")
    for method in options.methods:
        rows = []
        for seed in options.seeds:
            network, constant, seconds = trained(method, BEST[method], x, y, options.epochs or 10, seed)
            rows.append(certified(network, *test))
            bound = certgsvd.lipschitz(network, effort="fast")
            figures = f"{constant:.4g} | {bound.upper:.4g} | {bound.lower:.4g} | {seconds:.0f} s"
            print(f"| {method} | {seed} | {rows[-1][0]:.2f} | {rows[-1][1]:.2f} | {figures} |", flush=True)
        clean, proved = map(statistics.mean, zip(*rows, strict=True))
        print(f"| {method} | mean | {clean:.2f} | {proved:.2f} |", flush=True)


def step_costs(net, constants, x, y, repeats):
    """The median seconds of a step with each constant, taken in turns. None stands for plain training."""
    optimizer, seconds = (
        torch.optim.AdamW(net.parameters(), 1e-6, fused=True),
        {name: [] for name in constants},
    )
    for _ in range(repeats + 1):
        for name, constant in constants.items():
            start, logits = time.process_time(), net(x)
            loss = (
                certgsvd.margin_loss(logits, y, constant(), EPS) if constant else F.cross_entropy(logits, y)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seconds[name].append(time.process_time() - start)
    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}
    return ", ".join(
        f"{name} {1e3 * own:.1f} ms ({own / medians['plain']:.2f}×)" for name, own in medians.items()
    )


def step(options):
    x, y = (part[:BATCH] for part in fashion_mnist.load("train", options.data))
    for factory in (fashion_cnns.convnet, fashion_cnns.resnet):
        net = factory()
        constants = {"plain": None, "sdp": certgsvd.LipschitzEstimate(net, EXAMPLE)}
        if factory is fashion_cnns.convnet:
            constants["product"] = ProductOfNorms(net)
        print(f"{factory.__name__}: {step_costs(net, constants, x, y, 40)}", flush=True)


def residual(options):
    (x, y), test = (fashion_mnist.load(split, options.data) for split in ("train", "test"))
    torch.manual_seed(0)
    fashion_cnns.train_plainly(net := fashion_cnns.resnet(), x, y, epochs=2)
    start = time.process_time()
    result = certgsvd.harden(
        net, EXAMPLE, (x, y), eps=EPS, held_out=test, held_out_count=1000, epochs=options.epochs or 2
    )
    print(f"{result.epochs} epochs and both certifications: {time.process_time() - start:.0f} s")
    print("| | Clean | Certified | Witness | Proved bound | Estimate |")
    for name, own in {"before": result.before, "after": result.after}.items():
        shares = own.score, own.radii.certified_accuracy(EPS)
        cells = [f"{100 * share:.1f}" for share in shares]
        cells += [f"{value:.4g}" for value in (own.bound.lower, own.bound.upper, own.estimate)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def resnet18(options):
    """Fashion-MNIST's images, enlarged, stand in for ImageNet. The loss keeps the original's logits."""
    import timm

    torch.manual_seed(0)
    net, size = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), options.size
    images = fashion_mnist.load("train", options.data)[0][: 8 * options.steps + 64]
    x = F.interpolate((images - 0.45) / 0.225, size, mode="bilinear").expand(-1, 3, -1, -1)
    with torch.no_grad():
        targets = torch.cat([net(part) for part in x.split(64)])
    estimate = certgsvd.LipschitzEstimate(net, x, columns=options.columns)

    def report(name):
        bound = certgsvd.lipschitz(certgsvd.trace(net, x), effort=options.effort)
        with torch.no_grad():
            error = F.mse_loss(net(x[-64:]), targets[-64:]) / targets[-64:].var(0).mean()
            figures = f"{bound.lower:.3g} | {bound.upper:.3g} | {float(estimate(16)):.3g} | {error:.2f}"
        print(f"| {name} | {figures} |", flush=True)

    def loss(rows, done):
        return F.mse_loss(net(x[rows]), targets[rows]) + certgsvd.lipschitz_penalty(estimate(), 1.0)

    def batches():
        return torch.randperm(len(x) - 64).split(8)

    print("| | Witness | Proved bound | Estimate | Logits' squared error over their variance |")
    report("before")
    list(epochs(net, loss, batches, options.steps, schedule_for(1, 8, options.rate, 0), silent))
    report("after")
    constants = {"plain": None, "sdp": estimate}
    print(f"Batch 32: {step_costs(net.train(), constants, x[:32], targets[:32].argmax(1), 3)}")


def main():
    runs = {run.__name__: run for run in (weights, compare, step, residual, resnet18)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=runs)
    parser.add_argument("--methods", nargs="+", choices=BEST, default=list(BEST))
    parser.add_argument("--weights", nargs="+", type=float, default=[0.5, 0.75, 1.0, 1.5])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--size", type=int, default=224, help="of ResNet-18's images")
    parser.add_argument("--steps", type=int, default=40, help="of ResNet-18's hardening, with 8 images each")
    parser.add_argument("--effort", default="fast", help="of ResNet-18's proofs")
    parser.add_argument("--columns", type=int, default=4, help="of ResNet-18's estimate")
    parser.add_argument("--rate", type=float, default=2e-3, help="of ResNet-18's hardening")
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    options = parser.parse_args()
    runs[options.what](options)


if __name__ == "__main__":
    main()
