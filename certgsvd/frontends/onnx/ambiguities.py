"""Refuses the ONNX files that runtimes may read in another way than we do.

The replay runs the model as it stands after its functions are inlined and its unused nodes are gone. It
cannot notice a difference that those steps make, so the checks here come before them.
"""

from collections.abc import Iterable, Iterator

import onnx
import onnx.inliner

from certgsvd.core.errors import InputError

# Runtimes have ops of their own in these domains, and prefer them to a file's function of the same name.
RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.", "org.pytorch.aten")

Functions = dict[tuple[str, str, str], onnx.FunctionProto]


def unambiguous(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its local functions inlined."""
    if model.functions:
        _write_defaults_out(model)
        model = onnx.inliner.inline_local_functions(model)
    _require_one_opset(model)
    _require_distinct_names(model.graph)
    return model


def _require_one_opset(model: onnx.ModelProto) -> None:
    """The specification says that the highest counts, and onnxruntime takes the last."""
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if versions and versions[-1] != max(versions):
        raise InputError(f"it declares the opsets {versions}, and runtimes differ on which counts; keep one")


def _require_distinct_names(graph: onnx.GraphProto) -> None:
    taken = {entry.name for entry in graph.input} | {tensor.name for tensor in graph.initializer}
    for name in (name for node in graph.node for name in node.output if name):
        if name in taken:
            raise InputError(f"it defines the tensor {name!r} twice; export it again")
        taken.add(name)


def _write_defaults_out(model: onnx.ModelProto) -> None:
    """The inliner drops an attribute that a call leaves out, even where the function gives it a default."""
    functions = {
        (function.domain, function.name, function.overload): function for function in model.functions
    }
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for call, function in (found for body in bodies for found in _calls(body, functions)):
        if not function.domain or str(function.domain).startswith(RUNTIME_DOMAINS):
            raise InputError(
                f"its function {function.name!r} is in the domain {function.domain!r}, where a runtime may "
                "put an op of its own in its place; move the function to a domain of yours"
            )
        given = {attribute.name for attribute in call.attribute}
        call.attribute.extend(default for default in function.attribute_proto if default.name not in given)
        _require_no_gap_passed_on(function, set(function.attribute) - given, functions)


def _require_no_gap_passed_on(function: onnx.FunctionProto, missing: set[str], functions: Functions) -> None:
    """A default of the inner function would fill the gap, but only for this one call of the outer."""
    for call, _ in _calls(function.node, functions) if missing else ():
        for attribute in call.attribute:
            if attribute.ref_attr_name in missing:
                raise InputError(
                    f"a call of its function {function.name!r} leaves out the attribute "
                    f"{attribute.ref_attr_name!r}, which goes on to another function; give it a value"
                )


def _calls(
    nodes: Iterable[onnx.NodeProto], functions: Functions
) -> Iterator[tuple[onnx.NodeProto, onnx.FunctionProto]]:
    """Those in branches and loop bodies too."""
    for node in nodes:
        if (function := functions.get((node.domain, node.op_type, node.overload))) is not None:
            yield node, function
        for attribute in node.attribute:
            yield from _calls(attribute.g.node, functions)
