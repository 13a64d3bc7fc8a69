"""What a model's outputs look like. No claim rests on this: it only tells when a rule would be a guess."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.graph import ops
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.lipschitz.magnitudes import magnitudes
from certgsvd.core.radii.classifier import is_sigmoid, last_computed

# Balls cannot hold a half-line, so one is cut off here.
FAR = 2.0**20
PROBES = 64
# How far a range may overshoot its true end by rounding: at most, and as a share of its width.
OVER, ROUNDING = 1e-6, 1e-10
# The probability of such a logit is within 1e-14 of 0 or 1.
LARGEST_LOGIT = 32.0
ENTRYWISE = (ops.Reshape, ops.Gather, ops.Affine, ops.Concat, ops.MaxPool, ops.Activation)


def usual_rule(graph: Graph) -> DecisionRule:
    """The largest of several outputs, one sigmoid against ½, or any other single output against 0."""
    threshold = None if graph.output.size > 1 else usual_threshold(graph)
    return DecisionRule(task="classify", threshold=threshold)


def usual_threshold(graph: Graph) -> float:
    return 0.5 if is_sigmoid(last_computed(graph)) else 0.0


def misreading(graph: Graph) -> str | None:
    """Why the usual rule is not what the outputs mean, if they show that."""
    if graph.output.size == 1:
        threshold = usual_threshold(graph)
        if never_crosses(graph, threshold):
            return f"the model's one output never crosses {threshold:g}, so it is no logit"
    elif _is_map(graph.output):
        return f"the model's outputs have the shape {graph.output.shape}, so they are not one score a class"
    elif _are_probabilities(graph) and not _sum_to_one(graph):
        return "the model's outputs are several probabilities that do not add up to 1"
    return None


def doubt(graph: Graph) -> str | None:
    """Why the outputs are not plainly class scores, one logit or one sigmoid."""
    last = last_computed(graph)
    if problem := misreading(graph):
        return problem
    if graph.output.size == 1:
        return (
            None if has_usual_threshold(graph) else "the model's one output is neither a logit nor a sigmoid"
        )
    if _is_map(last) and not _sum_to_one(graph):
        return f"the model's outputs are a flattened map of shape {last.shape}"
    if _come_from(graph, lambda node: _kind(node) == "tanh"):
        return "the model's outputs come from a tanh, like actions or several labels"
    return None


def has_usual_threshold(graph: Graph) -> bool:
    """Whether the outputs are sigmoids, or logits that nothing has bent since the last weights."""
    if is_sigmoid(last_computed(graph)):
        return True
    bent = _come_from(graph, lambda node: isinstance(node.op, ops.Activation | ops.Softmax | ops.Length))
    return not bent and not never_crosses(graph, 0.0)


@torch.no_grad()
def is_far_from_zero(graph: Graph, x: Tensor) -> bool:
    """Whether the one output has one sign on all the samples, and is everywhere too large for a logit."""
    values = torch.cat([evaluate(graph, part) for part in x.split(64)])
    return bool((values > LARGEST_LOGIT).all() or (values < -LARGEST_LOGIT).all())


def never_crosses(graph: Graph, threshold: float) -> bool:
    """Whether every output stays on one side of the threshold, on all inputs."""
    low, high = (end - threshold for end in _output_range(graph))
    over = (ROUNDING * (high - low)).nan_to_num(posinf=0).clamp(max=OVER)
    if not ((low >= -over) | (high <= over)).all():
        return False
    # That range misses what activations beyond FAR do, so a crossing that is seen counts for more.
    noise = torch.randn(
        PROBES, *graph.input.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    seen = evaluate(graph, noise.to(graph.device)) - threshold
    return not ((seen > OVER).any(0) & (seen < -OVER).any(0)).any()


def _is_map(node: Node[Any]) -> bool:
    return max(node.shape) < node.size


def _are_probabilities(graph: Graph) -> bool:
    """Whether they are made of separate probabilities, or of their logarithms, entry by entry or as means."""

    def squashes(node: Node[Any]) -> bool:
        if isinstance(node.op, ops.Softmax):
            return node.shape[node.op.axis] != graph.output.size
        if _kind(node) == "clamp" and all(end.isfinite().all() for end in node.op.parameters):
            # A hard sigmoid is scaled afterwards, and clipped logits are not.
            return node is not last_computed(graph) or _is_unit(*node.op.parameters)
        return is_sigmoid(node)

    if _come_from(graph, squashes):
        return True
    curved = any(squashes(node) or _kind(node) in ("softplus", "tanh") for node in graph.nodes)
    if not curved or _come_from(graph, lambda node: isinstance(node.op, ops.Softmax)):
        return False
    low, high = _output_range(graph)
    logarithms = ((high.abs() <= OVER) & (low < 0)).all()
    return bool(logarithms or (_is_unit(low, high) and (high > 0.5).all()))


def _kind(node: Node[Any]) -> str | None:
    return node.op.kind if isinstance(node.op, ops.Activation) else None


def _is_unit(low: Tensor, high: Tensor) -> bool:
    return bool(((low >= -OVER) & (high <= 1 + OVER)).all())


def _pools(node: Node[Any]) -> bool:
    """Whether the node is a sum or a mean along an axis."""
    op = node.op
    return (
        isinstance(op, ops.Dense) and op.executed_terms > 0 and len(op.weight[op.weight != 0].unique()) == 1
    )


def _come_from(graph: Graph, wanted: Callable[[Node[Any]], bool]) -> bool:
    """Whether some outputs are entrywise functions, or means, of wanted nodes alone."""
    found = [False]
    for node in graph.nodes[1:]:
        sources = [found[index] for index in node.inputs]
        if isinstance(node.op, ops.Add | ops.Multiply):
            found.append(all(sources))
        else:
            passes = isinstance(node.op, ENTRYWISE) or (graph.output.size > 1 and _pools(node))
            found.append(wanted(node) or (passes and any(sources)))
    return found[-1]


@torch.no_grad()
def _sum_to_one(graph: Graph) -> bool:
    """Whether the outputs, or their exponentials, do at a few points."""
    points = torch.randn(
        4, *graph.input.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    outputs = evaluate(graph, points.to(graph.device))
    return any(bool(((shares.sum(1) - 1).abs() < OVER).all()) for shares in (outputs, outputs.exp()))


def _output_range(graph: Graph) -> tuple[Tensor, Tensor]:
    zero = torch.zeros((), dtype=torch.float64, device=graph.device)
    cut = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Softmax) and node.op.log:
            cut[node.index] = (zero - FAR, zero)
        elif isinstance(node.op, ops.Activation) and node.op.kind in ("relu", "softplus"):
            cut[node.index] = (zero, zero + FAR)
    found = magnitudes(graph, cut, {graph.output.index})[graph.output.index]
    return found.low.nan_to_num(-math.inf, math.inf, -math.inf), found.high.nan_to_num(
        math.inf, math.inf, -math.inf
    )
