"""Short, distinct layer names from the names that exporters give their nodes."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import onnx

MAX_LENGTH = 60


class LayerNames:
    """Names a node after the module that it came from, where the exporter says."""

    def __init__(self, nodes: Sequence[onnx.NodeProto]) -> None:
        modules = {_module(node) for node in nodes}
        self._containers = {name[: dot.start()] for name in modules for dot in re.finditer(r"\.", name)}
        self._counts: Counter[str] = Counter()
        self._op_named = {"input": "", "normalization": ""}

    def suggest(self, node: onnx.NodeProto) -> str:
        module = _module(node)
        if module in self._containers:
            module = f"{module}.{node.op_type.lower()}"
        name = module or _text(node.name).strip("/").removeprefix("node_") or _text(node.op_type)
        return name[-MAX_LENGTH:]

    def take(self, node: onnx.NodeProto) -> str:
        """The suggestion, made distinct by the op or by a number. Unnamed nodes are always numbered."""
        name = self.suggest(node)
        if self._op_named.get(name, node.op_type) != node.op_type:
            name = f"{name}.{node.op_type.lower()}"
        stem = name
        while name in self._op_named or (name == stem and not node.name):
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + bool(node.name)}"
        self._op_named[name] = node.op_type
        return name


def _module(node: onnx.NodeProto) -> str:
    """'layer1.0.conv1' for '/layer1/layer1.0/conv1/Conv'."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return "".join(re.findall(r"'([^']*)'", _text(entry.value))[-2:-1])
    scopes = [scope for scope in _text(node.name).split("/")[:-1] if scope]
    pairs = zip_longest(scopes, scopes[1:], fillvalue="")
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))


def _text(name: str) -> str:
    return "".join(character if character.isprintable() else "_" for character in str(name))
