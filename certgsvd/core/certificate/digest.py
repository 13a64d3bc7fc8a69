"""SHA-256 digests of a graph and of a certificate's content."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Graph


def graph_digest(graph: Graph) -> str:
    """Covers every op, connection, shape and constant, but no layer's name.

    A field at its default is left out, so that adding a field to an op keeps older digests.
    """
    parts = []
    for node in graph.nodes:
        fields = [
            (f.name, getattr(node.op, f.name), f.default) for f in dataclasses.fields(node.op) if f.compare
        ]
        own = {
            name: value for name, value, default in fields if isinstance(value, Tensor) or value != default
        }
        parts.append([type(node.op).__name__, node.inputs, node.shape, own])
    return digest(parts)


def digest(content: Iterable[Any] | Mapping[str, Any]) -> str:
    """Of anything that JSON can hold, and tensors within it."""
    return (
        "sha256:"
        + hashlib.sha256(json.dumps(content, sort_keys=True, default=_of_tensor).encode()).hexdigest()
    )


def _of_tensor(tensor: Tensor) -> list[Any]:
    raw = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return [
        str(tensor.dtype).removeprefix("torch."),
        list(tensor.shape),
        hashlib.sha256(raw.data).hexdigest(),
    ]
