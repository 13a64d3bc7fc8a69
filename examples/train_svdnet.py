"""Trains both forms of SVDNet, and their encoder alone, on Fashion-MNIST; measures and saves them."""

import argparse
import time
from pathlib import Path

import fashion_mnist
import numpy as np
import torch
from torch import Tensor, nn

import certgsvd
from certgsvd.decomposition.svdnet import mlp
from certgsvd.decomposition.training import Schedule, train

WIDTHS = (256, 48)
SAMPLES = 2000


def plain(x: Tensor, y: Tensor, schedule: Schedule, widths: tuple[int, ...] = WIDTHS) -> nn.Module:
    model = nn.Sequential(mlp(x[0].numel(), *widths), nn.Linear(widths[-1], 10))
    train(model, lambda batch: nn.functional.cross_entropy(model(x[batch]), y[batch]), len(x), schedule)
    return model


def svdnet(x: Tensor, y: Tensor, schedule: Schedule, exact: bool) -> nn.Module:
    model = certgsvd.SVDNet(WIDTHS, x.shape[1:], 10, exact=exact)
    model.fit(x, y, **vars(schedule))
    return model


def errors(model: certgsvd.SVDNet, x: Tensor) -> str:
    """Relative to ‖x‖, of the model as it runs in float32."""
    code, length = model.encode(x), x.flatten(1).double().norm(dim=1)
    norm = (code.double().norm(dim=1) / length - 1).abs()
    inverse = (model.decode(code) - x).flatten(1).norm(dim=1) / length
    return f"norm error ≤ {norm.max():.1e}, inverse error {inverse.mean():.1e} (≤ {inverse.max():.1e})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="folder of idx files")
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for the results")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--limit", type=int, help="train on the first LIMIT images only")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    try:
        schedule = Schedule(epochs=arguments.epochs, learning_rate=5e-3, seed=arguments.seed)
        training, (x, y) = (fashion_mnist.load(split, arguments.data) for split in ("train", "test"))
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, EOFError, ValueError, certgsvd.InputError) as error:
        parser.error(str(error))

    images, labels = (part[: arguments.limit] for part in training)
    np.savez_compressed(arguments.out / "test_samples.npz", x=x[:SAMPLES].numpy(), y=y[:SAMPLES].numpy())
    for name, exact in {"learned": False, "exact": True, "plain": None}.items():
        torch.manual_seed(arguments.seed)
        start = time.process_time()
        model = plain(images, labels, schedule) if exact is None else svdnet(images, labels, schedule, exact)
        model.requires_grad_(False)
        accuracy = (model(x).argmax(1) == y).double().mean()
        print(f"{name}: test accuracy {accuracy:.2%}, {time.process_time() - start:.0f} CPU s", flush=True)
        if isinstance(model, certgsvd.SVDNet):
            print(f"  {errors(model, x)}")
            model.save(arguments.out / f"svdnet_{name}.safetensors")


if __name__ == "__main__":
    main()
