"""Trains both forms of SVDNet, and their encoder alone, on Fashion-MNIST; measures and saves them."""

import argparse
import itertools
import math
import time
from pathlib import Path

import fashion_mnist
import numpy as np
import torch
from torch import Tensor, nn

import certgsvd

WIDTHS = (256, 48)
SAMPLES = 2000


def plain(
    x: Tensor,
    y: Tensor,
    widths: tuple[int, ...],
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> nn.Module:
    """An SVDNet's encoder with a linear layer after it, trained as `SVDNet.fit` would train it."""
    sizes = itertools.pairwise([x[0].numel(), *widths])
    layers = [layer for pair in sizes for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(nn.Flatten(), *layers[:-1], nn.Linear(widths[-1], 10))
    batches = math.ceil(len(x) / batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=epochs * batches)
    torch.manual_seed(seed)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).tensor_split(batches):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
            rates.step()
    return model.eval()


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
    if arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    schedule = {"epochs": arguments.epochs, "batch_size": 256, "learning_rate": 5e-3, "seed": arguments.seed}
    try:
        training, (x, y) = (fashion_mnist.load(split, arguments.data) for split in ("train", "test"))
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))

    images, labels = (part[: arguments.limit] for part in training)
    np.savez_compressed(arguments.out / "test_samples.npz", x=x[:SAMPLES].numpy(), y=y[:SAMPLES].numpy())
    for name, exact in {"learned": False, "exact": True, "plain": None}.items():
        torch.manual_seed(arguments.seed)
        start = time.process_time()
        if exact is None:
            model = plain(images, labels, WIDTHS, **schedule)
        else:
            model = certgsvd.SVDNet(WIDTHS, images.shape[1:], 10, exact=exact)
            model.fit(images, labels, **schedule)
        model.requires_grad_(False)
        accuracy = (model(x).argmax(1) == y).double().mean()
        print(f"{name}: test accuracy {accuracy:.2%}, {time.process_time() - start:.0f} CPU s", flush=True)
        if isinstance(model, certgsvd.SVDNet):
            print(f"  {errors(model, x)}")
            model.save(arguments.out / f"svdnet_{name}.safetensors")


if __name__ == "__main__":
    main()
