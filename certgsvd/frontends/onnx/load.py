"""From an ONNX file to a network that has been replayed against onnxruntime."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.errors import InputError, UnsupportedModel
from certgsvd.frontends import layers
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.independence import require_independent_samples
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.onnx.lowering import lower
from certgsvd.frontends.onnx.model_file import read_model
from certgsvd.frontends.onnx.runtime import Runtime, mixing_layer
from certgsvd.frontends.onnx.signature import signature_of
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.replay import replay
from certgsvd.graph.evaluate import evaluate
from certgsvd.graph.network import Network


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
    model = read_model(path, ports)
    signature = signature_of(model, input_shape, path.name)
    builder = Builder(signature.sample)
    builder.check_size(signature.shape(signature.batch or 1))
    for sentence in ports.sentences():
        builder.assume(sentence)
    if signature.dtype.itemsize < 4:
        builder.assume("The model's 16-bit weights are taken exactly, but it is taken to run in float32.")
    x = builder.reshape(layers.normalize_input(builder, mean, std), signature.shape(1))
    normalization = builder.finish(x)
    graph, layer_names = lower(model, signature, builder, x)
    runtime = Runtime(model, signature, path.name)

    def original(batch: Tensor) -> Tensor:
        return runtime(evaluate(normalization, batch.detach().to("cpu", torch.float64)))

    network = Network(graph, original, path.name, *map(layers.as_floats, (mean, std)))
    try:
        if runtime.batch != 1:
            require_independent_samples(path.name, runtime, runtime.batch_shape, torch.float32)
        replay(network, runtime.precision)
    except InputError as error:
        if runtime.batch == 1 or (layer := mixing_layer(runtime, layer_names)) is None:
            raise
        raise UnsupportedModel(
            layer,
            "it mixes the samples of a batch; export the model for one sample or, if the first axis "
            "is not a batch, fix its size and give the whole shape as --input-shape",
        ) from error
    return network
