"""Trains SVDNets, or ordinary models, on ever more imbalanced Fashion-MNIST, and draws measures of bias."""

import argparse
import json
from pathlib import Path

import fashion_mnist
import numpy as np
import torch
import train_svdnet
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import certgsvd

WIDTHS, BATCH = (64, 32), 128
PANELS = {
    "sigma_ratio": "σ1/σ2",
    "null_share": "Minority's energy in the null space",
    "leading_share": "Minority's energy along the leading direction",
}
Split = tuple[Tensor, Tensor]


def thinned(training: Split, minority: Tensor, ratio: float) -> Split:
    """Every sample of the other classes, and `ratio` of each minority class."""
    x, y = training
    kept = []
    for label in y.unique():
        members = (y == label).nonzero()[:, 0]
        count = max(1, round(ratio * len(members))) if label in minority else len(members)
        kept.append(members[torch.randperm(len(members))[:count]])
    return x[torch.cat(kept)], y[torch.cat(kept)]


def measured(training: Split, test: Split, minority: Tensor, steps: int, seed: int, ordinary: bool) -> dict:
    # About as many steps at every ratio, so that less data does not also mean less training.
    epochs = max(1, round(steps * BATCH / len(training[0])))
    schedule = {"epochs": epochs, "batch_size": BATCH, "learning_rate": 5e-3, "seed": seed}
    more = {}
    if ordinary:
        net = train_svdnet.plain(*training, WIDTHS, **schedule)
        svd = certgsvd.gsvd(certgsvd.trace(net, test[0][:1]), objective="volume", effort="fast")
        more = {
            "seen_ratio": float(svd.sigma_witness[0] / svd.sigma_witness[1]),
            "majority_in_first_column": float(1 - svd.U[minority, 0].square().sum()),
        }
    else:
        net = certgsvd.SVDNet(WIDTHS, test[0].shape[1:], 10, decoder=(64,))
        net.fit(*training, **schedule)
        svd = net.gsvd()
    found = certgsvd.bias(svd, *test)
    rare, correct = torch.isin(found.classes, minority), net(test[0]).argmax(1) == test[1]
    return {
        "sigma": found.sigma.tolist(),
        "effective_rank": found.effective_rank,
        "sigma_ratio": found.sigma_ratio,
        "null_share": float(found.null_share[rare].mean()),
        "leading_share": float(found.leading_share[rare].mean()),
        "majority_leading_share": float(found.leading_share[~rare].mean()),
        "minority_accuracy": float(correct[torch.isin(test[1], minority)].double().mean()),
        **more,
    }


def draw(runs: dict[float, list[dict]], path: Path) -> None:
    figure = Figure((9, 6.2), layout="constrained")
    spectrum, *panels = figure.subplots(2, 2).flat
    for (ratio, seeds), shade in zip(runs.items(), np.linspace(0, 0.85, len(runs)), strict=True):
        sigma = np.array([run["sigma"] for run in seeds])
        shares = (sigma / sigma.sum(1, keepdims=True)).mean(0)
        colour = colormaps["viridis"](shade)
        spectrum.plot(range(1, len(shares) + 1), shares, "o-", ms=3, color=colour, label=f"{ratio:g}")
    spectrum.set(title="Spectrum, as σ/Σσ", xlabel="i", ylim=0)
    spectrum.legend(title="sampling ratio", frameon=False, ncols=2)
    for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
        trend(axes, list(runs), np.array([[run[key] for run in seeds] for seeds in runs.values()]), title)
    figure.savefig(path)


def trend(axes: Axes, ratios: list[float], values: np.ndarray, title: str) -> None:
    """A dot for each seed, and a line through their means."""
    axes.plot(ratios, values, "o", color="#7c8594", markersize=3.5)
    axes.plot(ratios, values.mean(1), color="#1f5fbf")
    axes.set(title=title, xlabel="sampling ratio of the minority classes", xscale="log")
    axes.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios])
    axes.invert_xaxis()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="folder of idx files")
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for the results")
    parser.add_argument("--ratios", type=float, nargs="+", default=[1, 0.3, 0.1, 0.03, 0.01])
    parser.add_argument("--majority", type=int, nargs="+", default=[0], choices=range(10), help="kept whole")
    parser.add_argument("--ordinary", action="store_true", help="plain models, through a certified GSVD")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1400, help="of training, rounded to whole epochs")
    parser.add_argument("--limit", type=int, help="use the first LIMIT images of each split only")
    arguments = parser.parse_args(argv)
    minority = torch.tensor([label for label in range(10) if label not in arguments.majority])
    if not (len(minority) and arguments.seeds > 0 and all(0 < ratio <= 1 for ratio in arguments.ratios)):
        parser.error("the study needs a minority class, a seed, and ratios above 0 and at most 1")
    try:
        splits = [fashion_mnist.load(split, arguments.data) for split in ("train", "test")]
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))

    training, test = ((x[: arguments.limit], y[: arguments.limit]) for x, y in splits)
    runs: dict[float, list[dict]] = {ratio: [] for ratio in arguments.ratios}
    for ratio, seeds in runs.items():
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            kept = thinned(training, minority, ratio)
            seeds.append(measured(kept, test, minority, arguments.steps, seed, arguments.ordinary))
        columns = {key: [run[key] for run in seeds] for key in seeds[0] if key != "sigma"}
        summary = (f"{key} {np.mean(values):.3f} ± {np.std(values):.3f}" for key, values in columns.items())
        print(f"ratio {ratio:g}:", ", ".join(summary), flush=True)
    name = "bias_study_ordinary" if arguments.ordinary else "bias_study"
    (arguments.out / f"{name}.json").write_text(json.dumps(runs, indent=1))
    draw(runs, arguments.out / f"{name}.png")


if __name__ == "__main__":
    main()
