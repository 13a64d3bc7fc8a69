"""Finds and rewrites an expression or a statement by its syntax tree.

In a pattern, `_1`, `_2`, ... each stand for any expression. In its replacement they stand for what they
matched, and `_0` for the whole match.
"""

import ast
import copy
import re

from tests.mutation.source import in_order


def parse(text):
    (statement,) = ast.parse(text).body
    return statement.value if isinstance(statement, ast.Expr) else statement


def _is_wildcard(node):
    return isinstance(node, ast.Name) and re.fullmatch(r"_\d", node.id)


def _matches(pattern, node, bound):
    if _is_wildcard(pattern):
        bound[pattern.id] = node
        return isinstance(node, ast.expr)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list):
        return len(pattern) == len(node) and all(map(_matches, pattern, node, [bound] * len(node)))
    if isinstance(pattern, ast.AST):
        fields = (name for name in pattern._fields if name != "ctx")
        return all(_matches(getattr(pattern, name), getattr(node, name, None), bound) for name in fields)
    return pattern == node


def filled(replacement, bound):
    template = parse(replacement)
    parts = {id(n): copy.deepcopy(bound[n.id]) for n in ast.walk(template) if _is_wildcard(n)}
    return copy.deepcopy(template, parts)


def rewrites(tree, pattern, replacement):
    """Each node of the tree that the pattern matches, with what replaces it."""
    wanted = parse(pattern)
    for node in in_order(tree):
        if _matches(wanted, node, bound := {"_0": node}):
            yield node, filled(replacement, bound)
