"""Nodes that no analysis knows. A later lowering must absorb each one, or the model is refused."""

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.core.graph.graph import Graph
from certgsvd.frontends.builder import Value

# Each is written as an activation of this kind. A mask's parameter is False where the value is −∞.
# A variance is the identity, on the deviations that it goes on to square.
ERF, SIGN, VARIANCE, MASK = "erf", "sign", "variance", "mask"

PROBLEMS = {
    ERF: "Erf is supported only in a GELU; use nn.GELU, and export to ONNX with opset 20 or later",
    SIGN: "Sign jumps, so it has no Lipschitz bound; end the model before it",
    VARIANCE: "a variance is supported only in a LayerNorm; write that as (x − mean)/√(var + eps)",
    MASK: "it has a NaN or infinite weight, or a mask of −inf that no Softmax follows; mask just before one",
}


def is_activation(x: Value, kind: str) -> bool:
    return isinstance(x.op, ops.Activation) and x.op.kind == kind


def refuse_leftovers(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, ops.Activation) and node.op.kind in PROBLEMS:
            raise UnsupportedModel(node.name, PROBLEMS[node.op.kind])
