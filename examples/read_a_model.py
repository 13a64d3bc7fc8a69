"""Reads the example classifier through its GSVD, step by step. An editor runs each `# %%` as a cell."""

# %% The model, and a few labelled images.
from argparse import ArgumentParser
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

import certgsvd

parser = ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("build"), help="folder for the pictures")
parser.add_argument("--anchors", type=int, default=3, help="samples to look at closely")
parser.add_argument("--effort", default="balanced")
# In a notebook, the command line is the kernel's.
options = parser.parse_args([] if "get_ipython" in globals() else None)
options.out.mkdir(parents=True, exist_ok=True)

CLASSES = ("T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
here, pixels = Path(globals().get("__file__", "examples/.py")).parent, certgsvd.Domain(0, 1)
net = certgsvd.load(here / "fashion_mlp.onnx")
samples = certgsvd.read_data(here / "fashion_samples.npz", net.input_shape)
x, y = samples.x, samples.y


def bracket(lower: torch.Tensor, upper: torch.Tensor) -> str:
    """Rounded outwards, so that the printed bracket holds too."""
    down, up = (Context(3, way).create_decimal_from_float for way in (ROUND_FLOOR, ROUND_CEILING))
    return f"between {down(float(lower))} and {up(float(upper))}"


# %% What is the model most sensitive to? Each column of U contrasts some classes. Its σ says how fast that
# contrast can change, its witness how fast it does, and its input direction with which change of the image.
svd = certgsvd.gsvd(net, x.mean(0), objective="volume", domain=pixels, effort=options.effort)
proved = svd.sigma * (1 - svd.slack) ** 0.5
for i in range(3):
    contrast = f"{CLASSES[svd.U[:, i].argmax()]} against {CLASSES[svd.U[:, i].argmin()]}"
    print(f"Column {i + 1}, {contrast}: slope {bracket(svd.sigma_witness[i], proved[i])}.")
certgsvd.plot_gsvd(svd, options.out / "directions.png")

# %% How far around a sample is the model linear? As long as the anchored spectrum stays at the Jacobian's.
spectra = certgsvd.spectra(net, x[: options.anchors], domain=pixels, effort=options.effort)
for number, (slopes, jacobian) in enumerate(zip(spectra.slopes, spectra.jacobian, strict=True)):
    linear = spectra.radii[(slopes < 1.1 * jacobian).all(1)].tolist()
    print(f"Sample {number}: slopes within 10% of the Jacobian's up to radius {max(linear, default=0)}.")
certgsvd.plot_against_radius(spectra, options.out / "against_radius.png")

# %% How far must the first sample move for its two largest outputs to change places?
near = certgsvd.anchored_gsvd(net, x[0], 1.0, objective="volume", domain=pixels, effort=options.effort)
target = net(x[:1])
first, second = target[0].topk(2).indices
target[0, [first, second]] = target[0, [second, first]]
found = near.distance_to(target)
swap = f"To swap its scores for {CLASSES[first]} and {CLASSES[second]}"
print(f"{swap}, sample 0 must move {bracket(found.lower[0], found.upper[0])}.")
certgsvd.plot_gsvd(near, options.out / "anchored_directions.png")

# %% Where does the data lie? Two images are provably at least as far apart as their coordinates.
coordinates = svd.coordinates(x)
distances = torch.cdist(x.flatten(1).double(), x.flatten(1).double())
share = (coordinates.least_distances() / distances).nanmedian()
print(f"The coordinates prove {share:.0%} of the median pair's distance, with 10 numbers in place of 784.")
figure = Figure((6.4, 4.2), layout="constrained")
axes = figure.subplots()
for label, name in enumerate(CLASSES):
    axes.scatter(*coordinates.values[y == label, :2].T, s=14, color=colormaps["tab10"](label), label=name)
axes.set(title="Certified coordinates, in the input's units", xlabel="column 1 of U", ylabel="column 2 of U")
axes.set_aspect("equal", "datalim")
figure.legend(loc="outside right center", frameon=False)
figure.savefig(options.out / "coordinates.png")
