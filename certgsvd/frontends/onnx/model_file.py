"""Reads an ONNX file and its external data, and keeps only what its output needs."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from certgsvd.errors import InputError
from certgsvd.frontends.onnx.ports import choose_output, cut_at, fix_inputs
from certgsvd.frontends.pytorch.ports import Ports

OLDEST_OPSET = 8
STANDARD_DOMAINS = ("", "ai.onnx")
# What one protobuf message can hold, which is how the model reaches onnxruntime.
MAX_BYTES = 2**31 - 1


def read_model(path: Path, ports: Ports | None = None) -> onnx.ModelProto:
    """A self-contained model with one input and output, a known opset, no functions and no unused nodes."""
    model = _parse(path)
    if not OLDEST_OPSET <= opset_of(model) <= onnx.defs.onnx_opset_version():
        raise InputError(
            f"{path.name} uses ONNX opset {opset_of(model)}; export it with an opset from "
            f"{OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}"
        )
    if model.graph.sparse_initializer:
        raise InputError(f"{path.name} has sparse weights; export it with dense ones")
    ports, stored = ports or Ports(), {tensor.name for tensor in model.graph.initializer}
    declared = [entry.name for entry in model.graph.input if entry.name not in stored]
    cut_at(model, ports.input)
    choose_output(model.graph, ports.output, path.name)
    _drop_unused(model.graph)
    fix_inputs(model.graph, declared, ports)
    _load_external_data(model.graph, path)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def nodes_within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and those in its branches and loop bodies."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nodes_within(inner)


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _parse(path: Path) -> onnx.ModelProto:
    damaged = InputError(f"{path} is not an ONNX model, or is cut short; download or export it again")
    try:
        _check_bytes(path.stat().st_size, path)
        model = onnx.load_model_from_string(path.read_bytes())
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (DecodeError, ValidationError, RuntimeError) as error:
        raise damaged from error
    if not model.HasField("graph") or not model.opset_import:
        raise damaged
    return model


def _check_bytes(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of 2 GB for ONNX models; load it from torch instead")


def _drop_unused(graph: onnx.GraphProto) -> None:
    needed = {graph.output[0].name}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if needed.isdisjoint(node.output):
            del graph.node[position]
        else:
            needed.update(name for inner in nodes_within(node) for name in inner.input if name)
            needed.update(output.name for entry in node.attribute for output in entry.g.output)
    stored = {tensor.name for tensor in graph.initializer}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]
    # Old exporters list the weights among the inputs.
    read = [entry.name for entry in graph.input if entry.name in needed - stored]
    for position in reversed(range(len(graph.input))):
        name = graph.input[position].name
        if name in stored or (read and name not in read):
            del graph.input[position]


def _load_external_data(graph: onnx.GraphProto, path: Path) -> None:
    folder = path.parent.resolve()
    tensors = [tensor for tensor in tensors_of(graph) if uses_external_data(tensor)]
    try:
        files = {_confined_file(tensor, folder, path) for tensor in tensors}
        _check_bytes(sum(file.stat().st_size for file in {path, *files}), path)
        for tensor in tensors:
            load_external_data_for_tensor(tensor, str(folder))
            tensor.data_location = onnx.TensorProto.DEFAULT
            tensor.ClearField("external_data")
    except (OSError, ValueError, RuntimeError, ValidationError) as error:
        raise InputError(
            f"cannot read the weights that {path.name} keeps in another file ({error}); "
            "copy that file, whole, into the model's folder"
        ) from error


def _confined_file(tensor: onnx.TensorProto, folder: Path, path: Path) -> Path:
    """The file that holds the tensor, which from now on names it with no link on the way."""
    locations = [entry for entry in tensor.external_data if entry.key == "location"]
    if len(locations) != 1:
        raise ValueError(f"tensor {tensor.name!r} does not name one file")
    file = (folder / locations[0].value).resolve()
    if not file.is_relative_to(folder):
        raise InputError(
            f"{path.name} keeps weights in {locations[0].value!r}, which leads outside the model's folder; "
            "put the model and a real copy of its data in one folder"
        )
    locations[0].value = file.relative_to(folder).as_posix()
    return file
