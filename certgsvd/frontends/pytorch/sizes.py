"""Refuses a program that is too large, from the shapes that the export noted."""

import math
import operator
from collections.abc import Iterable, Mapping

from torch import Tensor, fx
from torch.export import ExportedProgram

from certgsvd.frontends.limits import Budget
from certgsvd.frontends.pytorch.folding import SHAPE_READERS, leaves
from certgsvd.frontends.pytorch.names import layer_name


def check_sizes(program: ExportedProgram, inputs: Mapping[str, fx.Node]) -> None:
    computed = set(inputs.values())
    budget = Budget(max([1, *(shape[0] for shape in _shapes(computed) if shape)]))
    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        sources = node.all_input_nodes
        constants = sum(map(math.prod, _shapes(source for source in sources if source not in computed)))
        layer, results = layer_name(node), [] if node.target is operator.getitem else _shapes([node])
        if node.target in SHAPE_READERS or computed.isdisjoint(sources):
            for shape in results:
                budget.fold(layer, shape, constants)
        else:
            computed.add(node)
            budget.weigh(layer, constants)
            for shape in results:
                budget.compute(layer, shape)


def _shapes(nodes: Iterable[fx.Node]) -> list[list[int]]:
    """A length that the export leaves open counts as 1."""
    examples = leaves([node.meta.get("val") for node in nodes], Tensor)
    return [[length if isinstance(length, int) else 1 for length in example.shape] for example in examples]
