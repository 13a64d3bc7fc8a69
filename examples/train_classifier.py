"""Trains the example classifier, and writes it as ONNX and safetensors beside 100 test images."""

import argparse
import math
from pathlib import Path

import fashion_mnist
import numpy as np
import onnx
import torch
import torch.nn.functional as F
from models import fashion_mlp
from safetensors.torch import save
from torch import Tensor, nn

EPOCHS = 20
BATCH = 256
# Noise and weight decay keep the slopes small, which gives the model radii worth certifying.
NOISE = 0.15
WEIGHT_DECAY = 0.1
SAMPLES = 100


def train(images: Tensor, labels: Tensor) -> nn.Module:
    model = fashion_mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
    steps = EPOCHS * math.ceil(len(images) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            x = images[batch]
            optimizer.zero_grad()
            F.cross_entropy(model(x + NOISE * torch.randn_like(x)), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def export_onnx(
    model: nn.Module, example: Tensor, path: Path, names: tuple[str, str] = ("image", "logits")
) -> None:
    program = torch.onnx.export(
        model,
        (example,),
        input_names=names[:1],
        output_names=names[1:],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    proto = program.model_proto
    graph = proto.graph
    # The exporter's metadata holds stack traces, with the paths of the machine that ran it.
    for part in (proto, graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    onnx.save(proto, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="folder of idx files")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="folder for the results")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        training, (x, y) = (fashion_mnist.load(split, arguments.data) for split in ("train", "test"))
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))

    torch.manual_seed(arguments.seed)
    model = train(*training)
    print(f"test accuracy: {(model(x).argmax(1) == y).float().mean():.2%}")

    export_onnx(model, x[:2], arguments.out / "fashion_mlp.onnx")
    (arguments.out / "fashion_mlp.safetensors").write_bytes(save(model.state_dict()))
    np.savez_compressed(arguments.out / "fashion_samples.npz", x=x[:SAMPLES].numpy(), y=y[:SAMPLES].numpy())


if __name__ == "__main__":
    main()
