"""A module's relaxed graph, with constants that follow the module's parameters as it trains."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.ellipsoids.sectors import Sector
from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends import layers, pending
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.copies import private_copy
from certgsvd.frontends.pytorch.isolation import isolated
from certgsvd.frontends.pytorch.lowering import input_nodes, lower
from certgsvd.frontends.pytorch.modules import export
from certgsvd.frontends.pytorch.ports import inner_path, one_to_one
from certgsvd.frontends.pytorch.precision import Widened, widen
from certgsvd.training.logits import up_to_logits
from certgsvd.training.tape import Tape, replayed

# The constants that a difference of two runs depends on. Biases and shifts cancel.
SLOPES = {
    **dict.fromkeys((ops.Dense, ops.Conv, ops.ConvTranspose), ("weight",)),
    ops.Affine: ("scale", "divisor"),
    Sector: ("center", "radius"),
}


class LiveGraph:
    """The module's function in eval mode, on all inputs, with each nonlinear node replaced by its sector."""

    def __init__(
        self, module: nn.Module, shape: Shape, mean: Statistics, std: Statistics, ports: Ports, logits: bool
    ) -> None:
        with isolated(), torch.autocast("cpu", enabled=False):
            copy = private_copy(module).eval()
            x = torch.zeros(1, *shape, dtype=widen(copy, *copy.parameters()))
            program = export(one_to_one(copy, ports, x, Widened), x)
            stored = {**program.state_dict, **program.constants}
            signature = program.graph_signature
            names = (*signature.parameters, *signature.buffers)
            with Tape({inner_path(name): stored[name] for name in names}) as tape:
                builder = Builder(shape)
                given = dict.fromkeys(input_nodes(program), layers.normalize_input(builder, mean, std))
                graph = builder.finish(lower(program, builder, given))
                pending.refuse_leftovers(graph)
                graph = up_to_logits(graph) if logits else graph
                self.graph = relax(graph, Section(0, 0, graph.output.index), {}).graph
        _require_bounded_slopes(self.graph)
        self._recipes = {
            (node.index, field): tape.recipes[constant]
            for node in self.graph.nodes
            for field in SLOPES.get(type(node.op), ())
            if (constant := getattr(node.op, field)) in tape.recipes
        }

    def refreshed(self, graph: Graph, weight: Callable[[str], Tensor], dtype: torch.dtype) -> Graph:
        """`graph`, a copy of this one in that dtype, with the constants of the weights of those names."""
        nodes = list(graph.nodes)
        constants = replayed(self._recipes.values(), weight, graph.device, dtype)
        for (index, field), constant in zip(self._recipes, constants, strict=True):
            nodes[index] = replace(nodes[index], op=replace(nodes[index].op, **{field: constant}))
        return replace(graph, nodes=tuple(nodes))


def _require_bounded_slopes(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, Sector) and not node.op.radius.isfinite().all():
            raise UnsupportedModel(
                node.name,
                "its slope has no bound over all inputs, as with a product or attention, so there is no "
                "constant to train against; replace the layer, or train only the part after it",
            )
