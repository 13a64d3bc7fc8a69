"""Reads Fashion-MNIST, or MNIST, from its four idx files. As a script, writes a split as .npz."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

_UNSIGNED_BYTES = b"\x00\x00\x08"
_PREFIXES = {"train": "train", "test": "t10k"}


def load(split: str, folder: Path = DEBIAN_FOLDER) -> tuple[Tensor, Tensor]:
    """The "train" or "test" images, as float32 (n, 1, 28, 28) in [0, 1], and their int64 labels."""
    images = _read_idx(Path(folder) / f"{_PREFIXES[split]}-images-idx3-ubyte.gz")
    labels = _read_idx(Path(folder) / f"{_PREFIXES[split]}-labels-idx1-ubyte.gz")
    return images[:, None].float() / 255, labels.long()


def _read_idx(path: Path) -> Tensor:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing: run `apt install dataset-fashion-mnist`, or name a folder with the idx files"
        )
    content = gzip.decompress(path.read_bytes())
    if not content.startswith(_UNSIGNED_BYTES):
        raise ValueError(f"{path} is not an idx file of bytes")
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=_PREFIXES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the folder of the idx files")
    options = parser.parse_args()
    x, y = load(options.split, options.data)
    np.savez(options.output, x=x, y=y)
