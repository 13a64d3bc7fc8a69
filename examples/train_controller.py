"""Trains a pendulum's controller to imitate a saturated feedback law, and writes controller.onnx."""

import argparse
from pathlib import Path

import torch
from torch import nn
from train_classifier import export_onnx


def torque(state: torch.Tensor) -> torch.Tensor:
    """For angles from upright and angular velocities, (batch, 2). It cancels gravity, and damps."""
    angle, velocity = state.split(1, 1)
    return -2 * torch.tanh((angle.sin() + 1.5 * angle + velocity) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="folder for the model")
    folder = parser.parse_args().out
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(1000):
        states = 2 * torch.rand(256, 2) - 1
        optimizer.zero_grad()
        nn.functional.mse_loss(model(states), torque(states)).backward()
        optimizer.step()
    export_onnx(model.eval(), states[:2], folder / "controller.onnx", ("state", "torque"))


if __name__ == "__main__":
    main()
