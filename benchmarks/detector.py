"""Whether a sample's local GSVD tells perturbed inputs from clean ones better than its margin does.

python benchmarks/detector.py MODEL DATA [--within R] [--samples 100]

Each input is its own anchor. The factors are the Jacobian's, or with --within those of the anchored GSVD.
"""

import argparse

import torch

import certgsvd
from certgsvd.blackbox.detector import Roc
from certgsvd.frontends.data import read_data
from certgsvd.search.witness.derivatives import jacobians


def scores(network: certgsvd.Network, x: torch.Tensor, within: float | None) -> dict[str, torch.Tensor]:
    """Higher is more suspect."""
    if within is None:
        U, sigma, _ = torch.linalg.svd(
            jacobians(network.graph, x, torch.arange(x[0].numel())), full_matrices=False
        )
    else:
        options = {"objective": "volume", "effort": "fast", "witnesses": False}
        found = [certgsvd.anchored_gsvd(network, sample, within, **options) for sample in x]
        U, sigma = torch.stack([svd.U for svd in found]), torch.stack([svd.sigma for svd in found])
    outputs, rows = network(x), U * sigma[:, None]
    top, label = outputs.max(1)
    margins = (top[:, None] - outputs).scatter(1, label[:, None], torch.inf)
    slopes = (rows - rows[torch.arange(len(x)), label][:, None]).norm(dim=2)
    return {
        "margin": -margins.amin(1),
        "distance to a tie": -(margins / slopes).amin(1),
        "σ₁": sigma[:, 0],
        "volume": sigma.log().sum(1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--within", type=float)
    parser.add_argument("--samples", type=int, default=100)
    arguments = parser.parse_args()
    network = certgsvd.load(arguments.model)
    samples = read_data(arguments.data, network.input_shape, limit=arguments.samples)
    radii = certgsvd.radius(network, samples.x, samples.y, effort="fast", arithmetic="real")
    kept = radii.correct & radii.attack_radius.isfinite()
    x, attacked = samples.x[kept].double(), radii.counterexamples[kept].double()
    clean = scores(network, x, arguments.within)
    for name, points in (("as found", attacked), ("doubled", 2 * attacked - x)):
        found = scores(network, points, arguments.within)
        areas = ", ".join(f"{key} {Roc(clean[key], found[key]).auc:.2f}" for key in clean)
        print(f"{network.name}, {len(x)} samples, {name}: {areas}", flush=True)


if __name__ == "__main__":
    main()
