"""From an ONNX file to a network that has been replayed against onnxruntime."""

import copy
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.radii.classifier import is_sigmoid, last_computed
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.independence import require_independent_samples
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.onnx import nnet
from certgsvd.frontends.onnx.lowering import lower
from certgsvd.frontends.onnx.model_file import read_model
from certgsvd.frontends.onnx.runtime import Runtime, mixing_layer, own_runtime
from certgsvd.frontends.onnx.signature import FLOAT_TYPES, Signature, signature_of
from certgsvd.frontends.ports import Ports, listed
from certgsvd.frontends.replay import replay
from certgsvd.frontends.sources import names_nnet


def load_onnx(
    path: Path,
    *,
    input_shape: Sequence[int] | None = None,
    mean: Statistics = None,
    std: Statistics = None,
    input: str | None = None,
    fixed: Mapping[str, Tensor] | None = None,
    output: str | None = None,
) -> Network:
    """The function that the model applies to one sample, after (x − mean)/std.

    `input_shape` is one sample's. It is needed where the file leaves a size open, and for a model
    with no batch axis whose input has several axes. `input` and `output` name one of the model's,
    or a tensor within it, and `fixed` holds the other inputs' values for a batch of one.
    """
    ports = Ports(input, fixed or {}, output)
    model, classes = read_model(path, ports)
    limits = nnet.input_limits(model.graph) if names_nnet(path) else None
    signature = signature_of(model, input_shape, path.name)
    builder = Builder(signature.sample)
    builder.check_size(signature.shape(signature.batch or 1))
    for sentence in ports.sentences():
        builder.assume(sentence)
    if classes:
        names = listed(list(map(str, classes)))
        builder.assume(f"The outputs are the scores that decide the label, among {names}.")
    if limits:
        builder.assume(
            "Inputs and outputs are in the file's raw units, and inputs are clipped to its limits."
        )
        if mean is not None or std is not None:
            raise InputError(f"{path.name} holds its own normalisation; drop --mean and --std")
    x = builder.reshape(layers.normalize_input(builder, mean, std), signature.shape(1))
    normalization = builder.finish(x)
    try:
        graph, layer_names = lower(model, signature, builder, x)
    except UnsupportedModel as refusal:
        layer, problem = refusal.args
        if input_shape is not None or (signature.batch or 1) == 1 or "--input-shape" not in problem:
            raise
        whole = ",".join(map(str, signature.shape(signature.batch or 1)))
        raise UnsupportedModel(
            layer,
            f"the input's first axis, of length {signature.batch}, was taken for a batch, and this layer "
            f"does not fit that. If the model has no batch axis, pass --input-shape {whole}",
        ) from refusal
    if classes and not _scores_fit(graph, len(classes)):
        raise InputError(f"{path.name} has {len(classes)} classes, but scores of shape {graph.output.shape}")
    dtypes = _dtypes(model, signature, layer_names)
    # The stand-in of a bfloat16 model is replayed without its roundings, which is sharper.
    rounding = own_runtime(copy.deepcopy(model), signature, path.name) if torch.bfloat16 in dtypes else None
    runtime = Runtime(model, signature, path.name)

    def running(on: Runtime) -> Network:
        def original(batch: Tensor) -> Tensor:
            return on(evaluate(normalization, batch.detach().to("cpu", torch.float64)))

        statistics = layers.as_floats(mean), layers.as_floats(std)
        return Network(graph, original, path.name, *statistics, dtypes, classes=classes, input_limits=limits)

    try:
        if runtime.batch != 1:
            require_independent_samples(path.name, runtime, runtime.batch_shape, torch.float32)
        replay(running(runtime), runtime.precision)
    except InputError as error:
        if runtime.batch == 1 or (layer := mixing_layer(runtime, layer_names)) is None:
            raise
        raise UnsupportedModel(
            layer,
            "it mixes the samples of a batch; export the model for one sample or, if the first axis "
            "is not a batch, fix its size and give the whole shape as --input-shape",
        ) from error
    return running(rounding or runtime)


def _scores_fit(graph: Graph, classes: int) -> bool:
    binary = classes == 2 and is_sigmoid(last_computed(graph))
    return graph.output.shape == (1, classes) or (binary and graph.output.shape == (1, 1))


def _dtypes(model: onnx.ModelProto, signature: Signature, computed: Container[str]) -> frozenset[torch.dtype]:
    """The input's type, and each that a tensor `computed` from the input is cast to."""
    casts = [node for node in model.graph.node if node.op_type == "Cast" and node.output[0] in computed]
    targets = [FLOAT_TYPES[entry.i] for node in casts for entry in node.attribute if entry.name == "to"]
    return frozenset({signature.dtype, *targets})
