import ast
import copy
from collections import Counter

import pytest

from tests.mutation import derived, patterns, table
from tests.mutation.__main__ import sample
from tests.mutation.source import ROOT, Definition


@pytest.fixture(scope="module")
def loaded():
    return table.load()


def test_every_entry_applies_to_the_source(loaded):
    assert not loaded[1], "\n".join(loaded[1])


def test_every_mutant_is_another_program_with_a_name_of_its_own(loaded):
    for mutant in loaded[0]:
        assert ast.dump(mutant.old) != ast.dump(mutant.new), mutant.name
        ast.parse(ast.unparse(copy.deepcopy(mutant.definition.node, {id(mutant.old): mutant.new})))
    assert not [name for name, count in Counter(m.name for m in loaded[0]).items() if count > 1]


def test_a_new_mutant_changes_the_sample_by_at_most_one(loaded):
    before = sample(loaded[0], 20, seed=0)
    assert sample([m for m in loaded[0] if m is not before[3]], 19, seed=0) == before[:3] + before[4:]


def test_a_pattern_ignores_formatting_and_binds_its_wildcards():
    tree = ast.parse("y = f(\n    (a + 1),  # why\n    'b',\n) + f(a)")
    ((old, new),) = patterns.rewrites(tree, 'f(_1, "b")', "_1 * _0")
    assert (ast.unparse(old), ast.unparse(new)) == ("f(a + 1, 'b')", "(a + 1) * f(a + 1, 'b')")


def test_an_entry_follows_its_function_to_another_module():
    assert table.keyed("elsewhere:divided", "label", "x / _1", "x").name == "rounding:divided:label"


@pytest.mark.parametrize(
    ("key", "pattern"), [("rounding:gone", "x"), ("rounding:divided", "y"), ("rounding:divided", "x")]
)
def test_an_entry_that_matches_nothing_or_twice_is_stale(key, pattern):
    with pytest.raises(LookupError):
        table.keyed(key, "label", pattern, "0")


def test_new_code_gets_its_mechanical_mutants():
    tree = ast.parse("def f(x, rounding): return up(g(up(x), rounding) + rounding * x + gamma(2) + TINY)")
    definition = Definition(ROOT / "certgsvd" / "core" / "new.py", "f", tree.body[0], tree)
    found = {m.label: m.source().partition("return ")[2] for m in derived.mutants_of(definition)}
    assert set(found) == {"up.1", "up.1.flip", "up.2", "up.2.flip", "rounding.1", "gamma.1", "TINY.1"}
    assert found["up.2"] == "up(g(x, rounding) + rounding * x + gamma(2) + TINY)"
    assert found["rounding.1"] == "up(g(up(x), rounding) + 0 * rounding * x + gamma(2) + TINY)"
    assert ".down(x)" in found["up.2.flip"]
