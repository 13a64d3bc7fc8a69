"""The package's definitions as syntax trees, and mutants of them."""

import ast
import copy
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True, eq=False)
class Definition:
    """A function, a method, or an assignment in a module or a class. `name` is its qualified name."""

    path: Path
    name: str
    node: ast.stmt = field(repr=False)
    tree: ast.Module = field(repr=False)

    @property
    def module(self):
        return ".".join(self.path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    @property
    def key(self):
        return key_of(self.path, self.name)


def key_of(path, name):
    """The module's last name and the qualified name, as in `ball:Ball.low`."""
    return f"{path.parent.name if path.stem == '__init__' else path.stem}:{name}"


@dataclass(frozen=True, eq=False)
class Mutant:
    """In the definition, the node `old` becomes `new`. One with an `exemption`, a reason, is not run."""

    definition: Definition
    label: str
    old: ast.AST
    new: ast.AST
    derived: bool = False
    exemption: str = ""

    @property
    def name(self):
        return f"{self.definition.key}:{self.label}"

    def source(self):
        """The weakened text of the module."""
        return ast.unparse(copy.deepcopy(self.definition.tree, {id(self.old): self.new}))


def _named(body, prefix=""):
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _named(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield prefix + ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node


@functools.cache
def definitions():
    """Every definition of the package, listed under its qualified name."""
    found = defaultdict(list)
    for path in sorted((ROOT / "certgsvd").rglob("*.py")):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for name, node in _named(tree.body):
            found[name].append(Definition(path, name, node, tree))
    return dict(found)


def candidates(key):
    """The definitions that a key may mean. One that moved to another module is found by its name alone."""
    named = definitions().get(key.partition(":")[2], [])
    return [definition for definition in named if definition.key == key] or named


def in_order(node):
    """The node and all below it, parents first."""
    yield node
    for child in ast.iter_child_nodes(node):
        yield from in_order(child)
