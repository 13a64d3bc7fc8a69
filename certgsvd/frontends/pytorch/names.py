"""Layer names from the modules that an exported op ran in."""

import operator

from torch import fx

from certgsvd.frontends.pytorch.ports import inner_path


def layer_name(node: fx.Node) -> str:
    """The module's path, followed by the op unless the module is one of torch's own layers."""
    if node.target is operator.getitem:
        return layer_name(node.all_input_nodes[0])
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    path = inner_path(path)
    if path and kind.startswith("torch.nn.") and not kind.startswith("torch.nn.modules.container"):
        return path
    op = getattr(node.target, "__name__", node.name).partition(".")[0].lstrip("_")
    return f"{path}.{op}" if path else op
