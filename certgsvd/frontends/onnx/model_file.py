"""Reads an ONNX file and its external data, and keeps only what its output needs."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.checker import ValidationError
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor, uses_external_data

from certgsvd.core.errors import InputError
from certgsvd.files import Limit, read_unpacked, reading, require_file, unpacked_size
from certgsvd.frontends.onnx import nnet, scikit
from certgsvd.frontends.onnx.ambiguities import unambiguous
from certgsvd.frontends.onnx.ports import choose_output, cut_at, fix_inputs
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.sources import names_nnet

OLDEST_OPSET = 8
STANDARD_DOMAINS = ("", "ai.onnx")
# Text for people, which may be in any encoding.
_REMARKS = ("doc_string", "denotation")
# What one protobuf message can hold, which is how the model reaches onnxruntime.
LIMIT = Limit(2**31 - 1, "load the model from torch instead")


def read_model(path: Path, ports: Ports | None = None) -> tuple[onnx.ModelProto, scikit.Classes | None]:
    """A self-contained model with one input and output, a known opset, no functions and no unused nodes.

    It comes with its classes, if it states any.
    """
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
    output, classes = scikit.choose_scores(model.graph, ports.output)
    choose_output(model.graph, output, path.name)
    _drop_unused(model.graph)
    scikit.require_no_labels(model.graph)
    fix_inputs(model.graph, declared, ports)
    _load_external_data(model.graph, path)
    return model, classes


def external_files(path: Path) -> Iterator[Path]:
    """Where the model says that it keeps weights. For a file that `read_model` would refuse, nowhere."""
    with contextlib.suppress(InputError):
        for tensor in tensors_of(_parse(path).graph):
            yield from (path.parent / entry.value for entry in _locations(tensor))


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def nodes_within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and those in its branches and loop bodies."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nodes_within(inner)


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Wherever they are: among the weights, in attributes, or in a branch."""
    return (part for part in _parts(graph) if isinstance(part, onnx.TensorProto))


def _parts(message: Message) -> Iterator[Message | str | bytes]:
    """All messages and names within it. A tensor's values are not read, since that would copy them."""
    yield message
    if isinstance(message, onnx.TensorProto):
        yield message.name
        yield from (part for entry in message.external_data for part in _parts(entry))
        return
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _parts(inner)
        elif field.type == field.TYPE_STRING and field.name not in _REMARKS:
            yield from [value] if isinstance(value, str | bytes) else value


def _parse(path: Path) -> onnx.ModelProto:
    damaged = InputError("it is truncated, damaged or not an ONNX model; download or export it again")
    with reading(path):
        if names_nnet(path):
            return nnet.as_onnx(read_unpacked(path, LIMIT))
        try:
            model = unambiguous(onnx.load_model_from_string(read_unpacked(path, LIMIT)))
        except (DecodeError, ValidationError, RuntimeError, ValueError) as error:
            raise damaged from error
        # protobuf hands over as bytes a name that is not UTF-8.
        garbled = any(isinstance(part, bytes) for part in _parts(model.graph))
        if garbled or not model.HasField("graph") or not model.opset_import:
            raise damaged
    return model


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
    with reading(path), warnings.catch_warnings(action="ignore"):
        try:
            # Tensor by tensor, since many may name the same bytes.
            external = sum(_external_size(tensor, folder) for tensor in tensors)
            LIMIT.check(unpacked_size(path, LIMIT) + external if external else 0)
            for tensor in tensors:
                load_external_data_for_tensor(tensor, str(folder))
                tensor.data_location = onnx.TensorProto.DEFAULT
                tensor.ClearField("external_data")
        except (OSError, ValueError, RuntimeError, ValidationError) as error:
            raise InputError(
                f"the weights that it keeps in another file cannot be read ({error}); "
                "copy that file, whole, into the model's folder"
            ) from error


def _external_size(tensor: onnx.TensorProto, folder: Path) -> int:
    file, info = _confined_file(tensor, folder), ExternalDataInfo(tensor)
    size = file.stat().st_size
    if size:
        require_file(file)
    return max(size - (info.offset or 0), 0) if info.length is None else info.length


def _locations(tensor: onnx.TensorProto) -> list[onnx.StringStringEntryProto]:
    return [entry for entry in tensor.external_data if entry.key == "location"]


def _confined_file(tensor: onnx.TensorProto, folder: Path) -> Path:
    """The file that holds the tensor, which from now on names it with no link on the way."""
    locations = _locations(tensor)
    if len(locations) != 1:
        raise ValueError(f"tensor {tensor.name!r} does not name one file")
    file = (folder / locations[0].value).resolve()
    if not file.is_relative_to(folder):
        raise InputError(
            f"it keeps weights in {locations[0].value!r}, which leads outside the model's folder; "
            "put the model and a real copy of its data in one folder"
        )
    locations[0].value = file.relative_to(folder).as_posix()
    return file
