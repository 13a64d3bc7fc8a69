"""Works out what one sample of an ONNX model's input is."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import torch
from onnx import TensorProto

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.onnx.ports import embeddings_of

FLOAT_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
}


@dataclass(frozen=True)
class Signature:
    """The model's one input. `batch` is how many samples it takes at once: None for any number."""

    name: str
    dtype: torch.dtype
    sample: Shape
    batch: int | None
    has_batch_axis: bool = True

    def shape(self, samples: int) -> Shape:
        return (samples, *self.sample) if self.has_batch_axis else self.sample


def signature_of(model: onnx.ModelProto, input_shape: Sequence[int] | None, file: str) -> Signature:
    name, declared = model.graph.input[0].name, model.graph.input[0].type.tensor_type
    if declared.elem_type not in FLOAT_TYPES:
        embeddings = embeddings_of(model.graph) or "TENSOR"
        raise InputError(
            f"{file}: its input '{name}' is not floating-point, so it has no small perturbations; certify it "
            f"from the embeddings on, with --input {embeddings}"
        )
    dtype = FLOAT_TYPES[declared.elem_type]
    sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim]
    if not sizes:
        sizes = [None] * (1 + len(input_shape or [0]))
    shown = ",".join(str(size or "?") for size in sizes)
    if input_shape is None:
        wanted = sizes if len(sizes) == 1 else sizes[1:]
        if None in wanted:
            raise InputError(f"{file} leaves its input's size open ({shown}); give --input-shape")
        input_shape = [size for size in wanted if size]
    sample = tuple(input_shape)
    if _fits(sample, sizes[1:]):
        return Signature(name, dtype, sample, sizes[0])
    if _fits(sample, sizes) and (sizes[0] or len(sizes) == 1):
        return Signature(name, dtype, sample, 1, has_batch_axis=False)
    raise InputError(
        f"{file} takes inputs of shape {shown}, which --input-shape {','.join(map(str, sample))} does not "
        "fit; give the shape of one sample, with no batch axis"
    )


def _fits(shape: Shape, sizes: Sequence[int | None]) -> bool:
    return len(shape) == len(sizes) and all(size in (None, n) for n, size in zip(shape, sizes, strict=True))
