"""Walks a functional exported program, and lowers each op through one table."""

import inspect
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.operator_schemas import normalize_function

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.graph import Node
from certgsvd.faults import raise_if_no_memory
from certgsvd.frontends.builder import WITHOUT_INTEGERS, Builder, Value
from certgsvd.frontends.masks import is_masked
from certgsvd.frontends.pytorch import (
    activations,
    arithmetic,
    folding,
    householder,
    masks,
    movement,
    normalization,
    ordering,
    products,
    recurrent,
    spatial,
    stand_in,
    upsampling,
)
from certgsvd.frontends.pytorch.isolation import summary
from certgsvd.frontends.pytorch.names import layer_name
from certgsvd.frontends.pytorch.ports import chosen_output, inner_path
from certgsvd.frontends.pytorch.precision import NARROW
from certgsvd.frontends.pytorch.rule import Call, Rule, aten
from certgsvd.frontends.pytorch.sizes import check_sizes

RULES: dict[Any, Rule] = {
    **arithmetic.RULES,
    **movement.RULES,
    **spatial.RULES,
    **stand_in.RULES,
    **upsampling.RULES,
    **activations.RULES,
    **normalization.RULES,
    **ordering.RULES,
    **products.RULES,
    **recurrent.RULES,
}

CONTROL_FLOW = (
    "its control flow depends on the values of the input, so it is not one fixed graph; "
    "remove the branch, or certify each side as a model of its own"
)
CONTROL_FLOW_OPS = {
    *(aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default),
    *(torch.ops.higher_order.cond, torch.ops.higher_order.while_loop),
}
# Ops whose second argument is the shape of their result.
SHAPED = {aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.expand.default}


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program with its in-place ops, and their effects on views, rewritten as pure ones."""
    # Before unused nodes go: a model that catches the exporter's error leaves only those of its branch.
    for node in program.graph.nodes:
        if node.target in CONTROL_FLOW_OPS:
            raise UnsupportedModel(layer_name(node), CONTROL_FLOW)
    check_sizes(program, input_nodes(program))
    return program.run_decompositions({})


def lower(
    program: ExportedProgram,
    builder: Builder,
    given: Mapping[str, Any],
    output_name: str | None = None,
    fixed_batch: int = 1,
    narrow: bool = False,
) -> Value:
    """The output for the `given` inputs: a batch of one, though the export may be for a larger batch.

    In a `narrow` model, which runs at 16 bits anyway, a cast to 16 bits is one more rounding error.
    """
    output = chosen_output(outputs_of(program), output_name)
    needed = _ancestors([output])
    _require_stateless(program, needed)
    _require_no_lookup(program, needed, given)
    values: dict[fx.Node, Any] = {}
    inputs = {**_stored(program), **given}
    for node in program.graph.nodes:
        if node.op == "placeholder":
            values[node] = inputs[node.name]
        elif node in needed and node.op == "call_function":
            builder.layer = layer_name(node)
            values[node] = _result(builder, node, values, fixed_batch, narrow)
    if is_masked(values[output]):
        raise UnsupportedModel("output", "a mask sets some of it to −inf; end the model before the mask")
    if not isinstance(values[output], Node):
        raise UnsupportedModel("output", "it does not depend on the input; check the model's forward method")
    return values[output]


def input_nodes(program: ExportedProgram) -> dict[str, fx.Node]:
    """What the user passes in, in order."""
    specs = program.graph_signature.input_specs
    nodes = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return {node.name: node for spec, node in nodes if spec.kind == InputKind.USER_INPUT}


def from_embeddings(path: str, width: int) -> str:
    return (
        "it takes integers such as token ids, which cannot be perturbed; certify from the embeddings on, "
        f"with --input {path} --input-shape LENGTH,{width} and the ids in --fix ARGUMENT=ids.npy"
    )


def outputs_of(program: ExportedProgram) -> Any:
    """The nodes of the results, nested as the model returns them."""
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    nodes = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    return program.call_spec.out_spec.unflatten(nodes)


def _require_no_lookup(program: ExportedProgram, needed: set[fx.Node], given: Mapping[str, Any]) -> None:
    """Before the walk, which would stop at the cast to integers with a message that helps less."""
    for node in program.graph.find_nodes(op="call_function", target=aten.embedding.default):
        table, indices = node.all_input_nodes
        if node in needed and any(
            isinstance(given.get(source.name), Node) for source in _ancestors([indices])
        ):
            name = layer_name(node)
            raise UnsupportedModel(name, from_embeddings(name, table.meta["val"].shape[-1]))


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += householder.operands(node) or node.all_input_nodes
    return found


def _require_stateless(program: ExportedProgram, needed: set[fx.Node]) -> None:
    signature, names = program.graph_signature, {node.name for node in needed}
    changed = {spec.target for spec in signature.output_specs} - {None}
    for spec in signature.input_specs:
        if spec.target in changed and spec.arg.name in names:
            path = inner_path(str(spec.target))
            raise UnsupportedModel(
                path.rpartition(".")[0] or path,
                f"each run changes '{path}', so the model is not one fixed function; "
                "call .eval() on it, or remove the update",
            )


def _stored(program: ExportedProgram) -> dict[str, Any]:
    stored = {**program.state_dict, **program.constants}
    inputs: dict[str, Any] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            constant = stored.get(str(spec.target))
            if not isinstance(constant, Tensor):
                raise UnsupportedModel(spec.arg.name, "it is not a tensor; use only ordinary torch layers")
            inputs[spec.arg.name] = constant.detach().cpu()
    return inputs


def _result(
    builder: Builder, node: fx.Node, values: dict[fx.Node, Any], fixed_batch: int, narrow: bool
) -> Any:
    if operands := householder.operands(node):
        return householder.lower(builder, *(values[source] for source in operands), *node.args[1:])
    if any(source not in values for source in node.all_input_nodes):
        builder.refuse(f"{node.target} runs a subgraph, which is not supported; write it with plain layers")
    args, kwargs = fx.map_arg(node.args, values.__getitem__), fx.map_arg(node.kwargs, values.__getitem__)
    if node.target is operator.getitem:
        return _item(builder, *args)
    if node.target in SHAPED and isinstance(args[0], Node):
        args = (args[0], _for_one_sample(args[1], fixed_batch), *args[2:])
    examples = folding.leaves(node.meta.get("val"), Tensor)
    call = Call(builder, node.target, args, kwargs, examples[0].dtype if examples else torch.float32)
    try:
        if folding.is_constant(call):
            return folding.fold(call)
        result = _lowered(call)
    except (RuntimeError, IndexError) as error:
        raise_if_no_memory(error)
        builder.refuse(f"{call.op} fails on a batch of one sample ({summary(error)}); export it for one")
    if not (narrow and call.dtype in NARROW):
        _require_no_coarser(call, node)
    return result


def _item(builder: Builder, results: Any, position: Any) -> Any:
    if position >= len(results):
        builder.refuse(
            "the model uses its indices or statistics, which is not supported; use only its values"
        )
    return results[position]


def _for_one_sample(shape: Any, batch: int) -> list[int]:
    return [shape[0] // batch, *shape[1:]] if shape and shape[0] % batch == 0 else list(shape)


def _lowered(call: Call) -> Any:
    builder = call.builder
    if call.op not in RULES:
        builder.refuse(
            normalization.RANDOM
            if folding.is_random(call.op)
            else f"{call.op} is not supported; write it with supported ops, or end the model before it"
        )
    if call.dtype.is_complex:
        builder.refuse("it computes with complex numbers; write it with real ones")
    rule = RULES[call.op]
    normalized = normalize_function(
        call.op, tuple(call.args), dict(call.kwargs), normalize_to_only_use_kwargs=True
    )
    if normalized is None:
        builder.refuse(f"the arguments of {call.op} cannot be read; please report this")
    for name, argument in normalized.kwargs.items():
        if name not in rule.computed and folding.leaves(argument, Node):
            builder.refuse(
                f"the argument '{name}' of {call.op} depends on the input, which is not supported; "
                "make it a constant, or end the model before it"
            )
    try:
        inspect.signature(rule.lower).bind(call, **normalized.kwargs)
    except TypeError as error:
        builder.refuse(f"{call.op} has an argument that is not modelled ({error}); please report this")
    return masks.lower(call, normalized.kwargs, rule.lower)


def _require_no_coarser(call: Call, node: fx.Node) -> None:
    """Casts, `dtype=` arguments and writes into other tensors all show in the result's dtype."""
    sources = folding.leaves([source.meta.get("val") for source in node.all_input_nodes], Tensor)
    unchanged = all(source.dtype == call.dtype for source in sources if source.is_floating_point())
    if call.dtype not in (torch.float32, torch.float64) and not (unchanged and call.dtype.is_floating_point):
        way_out = "keep it in float32" if call.dtype.is_floating_point else WITHOUT_INTEGERS
        call.builder.refuse(f"it converts to {call.dtype}, which makes the function jump; {way_out}")
