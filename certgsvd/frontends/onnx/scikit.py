"""scikit-learn's exports: the ops of ai.onnx.ml that are linear, and the scores behind a predicted label."""

from collections.abc import Mapping

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.frontends.builder import Value
from certgsvd.frontends.onnx.call import Call, Lowering

DOMAIN = "ai.onnx.ml"
Classes = tuple[int, ...] | tuple[str, ...]
Producers = Mapping[str, onnx.NodeProto]


def scaler(call: Call) -> Value:
    return call.builder.affine(_rows(call), center=_floats(call, "offset"), scale=_floats(call, "scale"))


def linear_regressor(call: Call) -> Value:
    call.choice("post_transform", ["NONE"])
    return _linear(call, call.attribute("targets"))


def linear_classifier(call: Call) -> list[Value]:
    """Its label, which no output may read, stands for the scores too."""
    call.without_effect("multi_class", "classlabels_ints", "classlabels_strings")
    if (classes := len(call.attribute("intercepts", ()))) < 2:
        call.refuse("it has no intercept for each class; export the model with a current skl2onnx")
    scores, transform = _linear(call, classes), call.choice("post_transform", ["NONE", "SOFTMAX", "LOGISTIC"])
    if transform != "NONE":
        builder = call.builder
        scores = (
            builder.softmax(scores, 1) if transform == "SOFTMAX" else builder.activation(scores, "sigmoid")
        )
    return [scores, scores]


LOWERINGS: dict[str, Lowering] = {
    "Scaler": scaler,
    "LinearRegressor": linear_regressor,
    "LinearClassifier": linear_classifier,
}


def _rows(call: Call) -> Value:
    # These ops give float32, whatever they take.
    if call.signature.dtype != torch.float32 or len(call.x.shape) != 2:
        call.refuse("it needs rows of float32; export the model for an example of that type")
    return call.x


def _floats(call: Call, name: str) -> Tensor:
    if not (values := call.attribute(name, ())):
        call.refuse(f"its attribute {name!r} is missing; export the model again")
    return torch.tensor(values, dtype=torch.float64)


def _linear(call: Call, outputs: int) -> Value:
    bias = _floats(call, "intercepts") if call.attribute("intercepts") else None
    return call.builder.dense(_rows(call), _floats(call, "coefficients").view(outputs, -1), bias)


def choose_scores(graph: onnx.GraphProto, name: str | None) -> tuple[str | None, Classes | None]:
    """The tensor to certify for the output of that name, and its classes if the model states them.

    A label, which is the default, becomes the scores whose largest decides it, or one score that decides it
    against ½. A ZipMap's dictionaries become the tensor that they are made from.
    """
    producers = {output: node for node in graph.node for output in node.output}
    outputs = [output.name for output in graph.output]
    chosen = {str(place): own for place, own in enumerate(outputs)}.get(name or "", name)
    labels = {own: source for own in outputs if (source := _label_source(own, producers))}
    if chosen is None and len(labels or outputs) == 1:
        chosen = next(iter(labels or outputs))
    scores, classes = None, None
    if len(labels) == 1 and chosen in outputs:
        (source,) = labels.values()
        if _is(source, "LinearClassifier"):
            scores, classes = _of_classifier(source, untransformed=chosen in labels)
        else:
            scores, classes = _of_lookup(source, producers, graph)
    if chosen in labels and scores:
        return scores, classes
    if (node := producers.get(chosen or "")) and _is(node, "ZipMap") and node.input:
        return node.input[0], _stated_classes(node)
    return name, classes


def require_no_labels(graph: onnx.GraphProto) -> None:
    read = {graph.output[0].name, *(name for node in graph.node for name in node.input)}
    if any(_is(node, "LinearClassifier") and read.intersection(node.output[:1]) for node in graph.node):
        raise InputError("the model computes with a predicted label, which jumps; choose its scores instead")


def _is(node: onnx.NodeProto | None, *ops: str) -> bool:
    return node is not None and node.op_type in ops and node.domain in ("", "ai.onnx", DOMAIN)


def _attributes(node: onnx.NodeProto) -> dict[str, object]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _before_copies(name: str, producers: Producers) -> str:
    """Of whole numbers or strings, the tensor that this one is only a copy of."""
    for _ in producers:
        node = producers.get(name)
        casts = node is not None and _is(node, "Cast") and _attributes(node) == {"to": TensorProto.INT64}
        if node is None or not node.input or not (casts or _is(node, "Identity", "Reshape")):
            break
        name = node.input[0]
    return name


def _label_source(name: str, producers: Producers) -> onnx.NodeProto | None:
    node = producers.get(name := _before_copies(name, producers))
    if node and _is(node, "ArrayFeatureExtractor") and len(node.input) == 2:
        return node if _is(producers.get(_before_copies(node.input[1], producers)), "ArgMax") else None
    return node if node and _is(node, "LinearClassifier") and node.output[0] == name else None


def _of_classifier(node: onnx.NodeProto, untransformed: bool) -> tuple[str, Classes]:
    """The label goes by the scores before their transform."""
    for entry in node.attribute:
        if untransformed and entry.name == "post_transform":
            entry.s = b"NONE"
    return node.output[-1], _stated_classes(node)


def _stated_classes(node: onnx.NodeProto) -> Classes:
    stated = (
        values for name, values in _attributes(node).items() if name.startswith("classlabels_") and values
    )
    return _classes(next(stated, None))


def _of_lookup(node: onnx.NodeProto, producers: Producers, graph: onnx.GraphProto) -> tuple[str, Classes]:
    stored = {
        tensor.name: tensor for tensor in graph.initializer if tensor.data_location != TensorProto.EXTERNAL
    }
    largest = producers[_before_copies(node.input[1], producers)]
    options = _attributes(largest)
    if node.input[0] not in stored or options.get("axis") not in (1, -1) or options.get("select_last_index"):
        raise InputError("the label is not that of the largest score; choose the scores with --output-name")
    classes, scores = _classes(numpy_helper.to_array(stored[node.input[0]]).tolist()), largest.input[0]
    # Two classes have the scores 1 − p and p, and the second is larger just where p > ½, in any rounding.
    joined = producers.get(scores)
    if len(classes) == 2 and joined and _is(joined, "Concat") and len(joined.input) == 2:
        rest, p = producers.get(joined.input[0]), joined.input[1]
        if rest and _is(rest, "Sub") and rest.input[1:] == [p] and _is(producers.get(p), "Sigmoid"):
            one = stored.get(rest.input[0])
            if (
                one
                and numpy_helper.to_array(one).ravel().tolist() == [1]
                and _attributes(joined) == {"axis": 1}
            ):
                return p, classes
    return scores, classes


def _classes(values: object) -> Classes:
    listed = values if isinstance(values, list) else []
    names = tuple(value.decode(errors="replace") if isinstance(value, bytes) else value for value in listed)
    if {type(name) for name in names} not in ({int}, {str}) or not 2 <= len(set(names)) == len(names):
        raise InputError(
            "the label's classes are not distinct names or whole numbers; export the model again"
        )
    return names
