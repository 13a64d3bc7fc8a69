"""Two GSVDs small enough to check by hand, with pictures of circles under a map and of a lift."""

import argparse
import math
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import nn

import certgsvd

SLACK = 0.1


def two_gains() -> nn.Module:
    """(10 tanh x₁, 0.5 tanh x₂). The gains are those of Brown et al.'s example; the map is ours."""
    scale = nn.Linear(2, 2, bias=False)
    scale.load_state_dict({"weight": torch.tensor([10.0, 0.5]).diag()})
    return nn.Sequential(nn.Tanh(), scale)


def decomposed(module: nn.Module, inputs: int) -> certgsvd.GSVD:
    network = certgsvd.trace(module, torch.zeros(1, inputs))
    return certgsvd.gsvd(network, slack=SLACK, construction="gains")


def show(title: str, svd: certgsvd.GSVD, point: list[float]) -> None:
    x = torch.tensor([point], dtype=torch.float64)
    v = svd.lift(x)
    print(title)
    values = {"σ": svd.sigma, "x": x, "v": v, "‖v‖": v.norm(), "UΣv": svd.output(v), "unlift": svd.unlift(v)}
    for name, value in values.items():
        print(f"  {name} = {', '.join(f'{entry:.3f}' for entry in value.flatten())}")


def draw_circles(svd: certgsvd.GSVD, path: Path) -> None:
    """Circles around the anchor, their images, and the ellipse UΣ makes of the sphere that each lifts to."""
    angles = torch.linspace(0, 2 * math.pi, 400, dtype=torch.float64)
    unit = torch.stack([angles.cos(), angles.sin()], 1)
    figure = Figure((10.5, 3.6), layout="constrained")
    inputs, heads, outputs = figure.subplots(1, 3)
    for radius in (0.5, 1, 2):
        v, colour = svd.lift(radius * unit), colormaps["viridis"](radius / 2.5)
        inputs.plot(*(radius * unit).T, color=colour)
        heads.plot(*v[:, :2].T, color=colour)
        heads.plot(*(radius * unit).T, ":", color=colour)
        outputs.plot(*svd.output(v).T, color=colour)
        outputs.plot(*((radius * unit * svd.sigma) @ svd.U.T).T, ":", color=colour)
    inputs.set(title="Circles of inputs x", aspect="equal")
    heads.set(title="The row-space part of v(x)", aspect="equal")
    outputs.set(title="f(x), inside the ellipses of UΣ", xlabel="the axes differ in scale")
    figure.savefig(path)


def draw_lift(svd: certgsvd.GSVD, path: Path) -> None:
    """The lift of a line is a curve in the plane, which meets the circle of radius |x| at v(x)."""
    x = torch.linspace(-3, 3, 241, dtype=torch.float64)[:, None]
    v, angles = svd.lift(x), torch.linspace(0, 2 * math.pi, 200)
    figure = Figure((8.5, 3.8), layout="constrained")
    graph, plane = figure.subplots(1, 2)
    graph.scatter(x, svd.output(v), c=x, s=7)
    graph.set(title="f(x) = tanh(x) = σ·(head of v)", xlabel="x")
    for radius in (1, 2, 3):
        plane.plot(radius * angles.cos(), radius * angles.sin(), ":", color="#7c8594")
    figure.colorbar(plane.scatter(*v.T, c=x, s=7), label="x")
    plane.set(title="The lift, with ‖v(x)‖ = |x|", xlabel="head", ylabel="tail", aspect="equal")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for the pictures")
    folder = parser.parse_args(argv).out
    folder.mkdir(parents=True, exist_ok=True)

    gains, line = decomposed(two_gains(), 2), decomposed(nn.Tanh(), 1)
    show("Gains (10, 0.5), by the paper's construction", gains, [3, 4])
    show("tanh on the line (our example)", line, [2])
    draw_circles(gains, folder / "circles.png")
    draw_lift(line, folder / "lift.png")


if __name__ == "__main__":
    main()
