"""Cuts an ONNX model down to a function from one tensor to one."""

import dataclasses

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.frontends.ports import Ports, assign, listed


def choose_output(graph: onnx.GraphProto, name: str | None, file: str) -> None:
    """Keep one output: one of the model's, by name or position, or any tensor within it."""
    names = [output.name for output in graph.output]
    known = {str(position): own for position, own in enumerate(names)}
    known |= {own: own for own in (*names, *_computed(graph))}
    if name not in known and (name is not None or len(names) != 1):
        found = f"has {len(names)} outputs" if name is None else f"has no output '{name}'"
        raise InputError(f"{file} {found}; choose one of {listed(names)} with --output-name")
    chosen = names[0] if name is None else known[name]
    graph.ClearField("output")
    graph.output.add(name=chosen)


def cut_at(model: onnx.ModelProto, name: str | None) -> None:
    """If the name is that of a tensor within the model, make it an input."""
    graph = model.graph
    if name is None or name not in _computed(graph):
        return
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    declared = next((info for info in (*inferred.value_info, *inferred.output) if info.name == name), None)
    if declared is None:
        raise InputError(f"--input: the type of '{name}' cannot be worked out; choose another tensor")
    graph.input.append(declared)
    for node in graph.node:
        node.output[:] = [f"{own} (unused)" if own == name else own for own in node.output]


def fix_inputs(graph: onnx.GraphProto, declared: list[str], ports: Ports) -> None:
    """Turn every input but one into a weight. `declared` also holds those that the output does not read."""
    inputs = {entry.name: entry for entry in graph.input}
    if not inputs:
        raise InputError("the model's output depends on no input; export it again")
    if ports.input is None and len(inputs) == 1 and not ports.fixed:
        ports = dataclasses.replace(ports, input=next(iter(inputs)))
    perturbed, fixed = assign(list(dict.fromkeys([*declared, *inputs])), list(inputs), ports)
    if perturbed not in inputs:
        raise InputError(f"the output does not depend on '{perturbed}'; choose another --input")
    graph.initializer.extend(_stored(inputs[name], value) for name, value in fixed.items() if name in inputs)
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name != perturbed:
            del graph.input[position]


def embeddings_of(graph: onnx.GraphProto) -> str | None:
    """The result of the first lookup in a table of weights at positions that depend on the input."""
    tables = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2}
    computed = {entry.name for entry in graph.input}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and computed.intersection(node.input):
            if node.op_type == "Gather" and node.input[0] in tables:
                return node.output[0]
            computed.update(filter(None, node.output))
    return None


def _computed(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.output if name}


def _stored(entry: onnx.ValueInfoProto, value: Tensor) -> onnx.TensorProto:
    declared = entry.type.tensor_type
    if not declared.elem_type:
        raise InputError(f"--fix {entry.name}: that input is not a tensor; export the model without it")
    given = (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
    sizes = [axis.dim_value for axis in declared.shape.dim]
    if given.ndim == len(sizes) - 1:
        given = given[None]
    # An open first axis is the batch, and the graph is for one sample.
    wanted = [size or (1 if axis == 0 and len(sizes) > 1 else None) for axis, size in enumerate(sizes)]
    fits = given.ndim == len(wanted) and all(
        n in (None, own) for n, own in zip(wanted, given.shape, strict=True)
    )
    if declared.HasField("shape") and not fits:
        shown = ",".join(str(size or "?") for size in wanted)
        raise InputError(f"--fix {entry.name}: it takes the shape ({shown}), not {tuple(value.shape)}")
    with np.errstate(all="ignore"):
        array = given.astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    if array.dtype.kind in "biu" and not np.array_equal(array, given):
        raise InputError(f"--fix {entry.name}: it takes {array.dtype}, which cannot hold the given values")
    return numpy_helper.from_array(array, entry.name)
