"""The samples of a run, from whatever holds them, checked against the model and the domain."""

import math
import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain, as_numbers
from certgsvd.core.graph.network import Network
from certgsvd.domains import in_words
from certgsvd.frontends.arguments import Model, as_network
from certgsvd.frontends.data import Samples, read_data_for
from certgsvd.frontends.data.streams import Stream, require_one_source, require_order, with_labels
from certgsvd.frontends.labels import as_positions
from certgsvd.frontends.spool import Spool
from certgsvd.frontends.units import require_unclipped


def gathered(
    model: Model, x: Any, y: Any, domain: Domain, example: Tensor | None = None, labelled: bool = True
) -> tuple[Network, Samples]:
    """The network, and a float64 copy of the samples, with their labels, which `as_labels` has yet to check.

    `y` gives labels to samples that have none. Unless `labelled`, all labels are left out.
    """
    if isinstance(x, str | os.PathLike):
        model, example = as_network(model, example), None
        x = read_data_for(model, x, labelled=labelled)
    classes = x.classes if isinstance(x, Samples) else None
    x, y = with_labels(x, y)
    stream = Stream(x)
    if y is not None:
        require_order(x, "the labels")
    network = as_network(
        model, stream.example if example is None and isinstance(model, nn.Module) else example
    )
    fitted, spool, labels, inside = domain.fitted(network.input_shape), Spool(), [], []
    for batch, own in stream.batches(network.input_shape, labelled):
        require_one_source(own, y)
        spool.append(batch)
        labels += [] if own is None else own.tolist()
        inside += fitted.contains(batch).tolist()
    if not inside:
        raise InputError("the data holds no samples")
    if not all(inside):
        raise InputError(
            f"sample {inside.index(False)} lies outside {in_words(fitted)}, as do {inside.count(False) - 1} "
            "more; widen --box, or rescale the data with --scale"
        )
    # A data set's labels are the user's own, so only its names are in doubt if their number is wrong.
    if classes is None and len(stream.classes or ()) == max(network.output_size, 2):
        classes = stream.classes
    y = (labels or y) if labelled else None
    if network.classes:
        y = None if y is None else as_positions(y, network.classes, classes)
        classes = tuple(map(str, network.classes))
    samples = spool.joined()
    if network.input_limits:
        require_unclipped(samples.amin(0), samples.amax(0), network)
    return network, Samples(samples, y, classes)


def checked_eps(eps: Any) -> Any:
    """None, a positive number, or a float64 tensor of them."""
    if eps is None:
        return None
    values = as_numbers(eps, "eps").detach().cpu().clone()
    if not ((values > 0) & (values < math.inf)).all():
        raise InputError("--eps must be a positive number, or in Python one for each sample")
    return values if values.ndim else float(values)


def each_eps(eps: Any, count: int) -> Tensor:
    """One float64 for each sample, so that no radius is rounded to a narrower type."""
    values = as_numbers(eps, "eps").detach().cpu()
    if values.ndim and (len(values), values.numel()) != (count, count):
        raise InputError(
            f"eps must be a number, or {count} numbers: one for each sample, not for each input. "
            f"It has shape {tuple(values.shape)}"
        )
    return values.reshape(-1).expand(count)


def checked_classes(classes: Sequence[str] | None, network: Network) -> tuple[str, ...] | None:
    if classes is not None and len(classes) not in (network.output_size, max(network.output_size, 2)):
        raise InputError(f"there are {len(classes)} class names for {network.output_size} outputs")
    return None if classes is None else tuple(str(name).encode(errors="replace").decode() for name in classes)
