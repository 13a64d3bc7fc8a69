"""Where a model comes from: the files behind its name, which no output may replace, and its weights."""

from collections.abc import Iterator
from pathlib import Path

# Certificates list these, and `verify` finds them by their text.
NO_WEIGHTS = (
    "No weights file was given: the weights are those that the factory returns, with the random "
    "generators seeded at 0. Unless it loads trained ones itself, this is an untrained model."
)
PARTLY_UNTRAINED = (
    "The weights file leaves some of the model's constants untrained: they are those that the factory "
    "draws, with the random generators seeded at 0."
)


def names_onnx(path: Path) -> bool:
    """Whether it is an ONNX file, or one that is read as ONNX."""
    return path.name.lower().endswith((".onnx", ".onnx.gz")) or names_nnet(path)


def names_nnet(path: Path) -> bool:
    return path.name.lower().endswith((".nnet", ".nnet.gz"))


def model_files(name: str, folder: Path = Path()) -> Iterator[Path]:
    """Every path that the name may stand for, from that folder. They need not exist."""
    path, place = folder / name, name.rpartition(":")[0]
    yield from (path, folder / place, folder / f"{place.replace('.', '/')}.py")
    if place == "hf":
        yield from (folder / name.removeprefix("hf:")).glob("*")
    if names_onnx(path):
        from certgsvd.frontends.onnx.model_file import external_files

        yield from external_files(path)
