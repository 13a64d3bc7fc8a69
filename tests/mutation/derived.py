"""The mechanical mutants of certgsvd.core: each rounding term dropped, and each direction flipped.

A label counts the uses of a name within the definition, outermost first: `up.2` drops the second `up`,
and `up.2.flip` makes it a `down`.
"""

import ast
from collections import Counter

from tests.mutation import patterns
from tests.mutation.source import Mutant, definitions, in_order

# Functions that move their first argument outward. Dropped, they leave that argument.
WIDENINGS = {"up", "down", "inflate", "nextafter", "known_above", "known_below"}
# Functions and constants that give an allowance. Dropped, they give 0.
ALLOWANCES = {"gamma", "product_error", "cover", "relative", "in_sum"}
CONSTANTS = {"TINY", "UNIT", "LIBM_ERROR", "EXP_ERROR", "FLOOR"}
# Variables that hold an allowance. They are dropped where they enter a formula, not where they are passed on.
VARIABLES = {"rounding"}
PAIRS = {"up": "down", "norm_up": "norm_down", "known_above": "known_below", "text_up": "text_down"}
OPPOSITES = PAIRS | {second: first for first, second in PAIRS.items()}


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _flipped(call):
    # The module need not import the opposite function.
    (home,) = (d for d in definitions()[OPPOSITES[_name(call.func)]] if ".core." in d.module)
    function = patterns.parse(f"__import__('importlib').import_module({home.module!r}).{home.name}")
    return ast.Call(function, call.args, call.keywords)


def _changes(node, operands):
    """The name that the node uses, and the node's replacements under the ends of their labels."""
    called = isinstance(node, ast.Call)
    name, changes = _name(node.func if called else node), {}
    read = isinstance(getattr(node, "ctx", None), ast.Load)
    term = read and (name in CONSTANTS or (name in VARIABLES and node in operands))
    if called and name in WIDENINGS:
        changes[""] = node.args[0]
    elif term or (called and name in ALLOWANCES):
        changes[""] = patterns.filled("0 * _0", {"_0": node})
    if called and name in OPPOSITES:
        changes[".flip"] = _flipped(node)
    return name, changes


def mutants_of(definition):
    nodes, uses = list(in_order(definition.node)), Counter()
    formulas = (node for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign))
    operands = {operand for formula in formulas for operand in ast.iter_child_nodes(formula)}
    for node in nodes:
        name, changes = _changes(node, operands)
        uses[name] += bool(changes)
        for end, new in changes.items():
            yield Mutant(definition, f"{name}.{uses[name]}{end}", node, new, derived=True)


def load():
    core = (d for named in definitions().values() for d in named if d.module.startswith("certgsvd.core."))
    return [mutant for definition in core for mutant in mutants_of(definition)]
