"""Turns whatever names a model into a network."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.graph.network import Network
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.locating import ModelFile, located


@public
@standard_settings()
def load(
    model: str | Path,
    *,
    weights: str | Path | None = None,
    input_shape: Sequence[int] | None = None,
    mean: Statistics = None,
    std: Statistics = None,
    trust_pickle: bool = False,
    untrained: bool = False,
    input: str | None = None,
    fixed: Mapping[str, Tensor | str | Path] | None = None,
    output: str | None = None,
) -> Network:
    """Load a .onnx, .nnet or .pt2 file, `file.py:factory`, `module:factory`, `timm:NAME` or `hf:NAME`.

    The network maps (batch, *input_shape) to (batch, outputs). It is compared with the model on sample
    inputs, and an op without a rule raises `UnsupportedModel`. A .onnx.gz file is unpacked in memory.

    `weights` is a checkpoint for a factory or a timm model. `input_shape` is that of one sample, with no
    batch axis. With `mean` and `std`, one value or one per channel, the network is x ↦ model((x − mean)/std);
    with neither, a timm or hf model takes those that it was published with. `trust_pickle` allows files whose
    loading can run code. A factory whose weights change with the seed is refused unless `untrained` says that
    they are meant.

    Of several inputs, `input` names the one that is perturbed, and `fixed` gives each other one its value for
    a batch of one, as a tensor or a file. Of several outputs, `output` names one.
    """
    with located(
        model, weights=weights, input_shape=input_shape, mean=mean, std=std, trust_pickle=trust_pickle,
        untrained=untrained, input=input, fixed=fixed, output=output,
    ) as found:  # fmt: skip
        if isinstance(found, ModelFile):
            return _imported(found)
        from certgsvd.frontends.pytorch.modules import trace

        example = torch.empty(1, *found.shape, device="meta")
        network = trace(found.module, example, mean=found.mean, std=found.std, **vars(found.ports))
        # This runs the module, so it comes last: the import must see what a first run does.
        assumptions = (*found.untrained_assumptions(), *network.graph.assumptions)
    graph = dataclasses.replace(network.graph, assumptions=assumptions)
    return dataclasses.replace(network, graph=graph, name=found.name, default_normalization=found.published)


def _imported(file: ModelFile) -> Network:
    # Each front end takes about half a second to import.
    if not file.is_onnx:
        from certgsvd.frontends.pytorch.archive import load_archive

        return load_archive(file.path, input_shape=file.shape, mean=file.mean, std=file.std, ports=file.ports)
    from certgsvd.frontends.onnx import load_onnx

    given = {key: value for key, value in vars(file.ports).items() if value}
    return load_onnx(file.path, input_shape=file.shape, mean=file.mean, std=file.std, **given)
