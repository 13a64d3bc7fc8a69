"""The files behind a model's name, which no output may replace."""

from collections.abc import Iterator
from pathlib import Path


def names_onnx(path: Path) -> bool:
    return path.name.lower().endswith((".onnx", ".onnx.gz"))


def model_files(name: str, folder: Path = Path()) -> Iterator[Path]:
    """Every path that the name may stand for, from that folder. They need not exist."""
    path, place = folder / name, name.rpartition(":")[0]
    yield from (path, folder / place, folder / f"{place.replace('.', '/')}.py")
    if place == "hf":
        yield from (folder / name.removeprefix("hf:")).glob("*")
    if names_onnx(path):
        from certgsvd.frontends.onnx.model_file import external_files

        yield from external_files(path)
