"""docs/ops.md lists what the rule tables hold, and its example works."""

import runpy
from pathlib import Path

import certgsvd

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "ops.md").read_text("utf-8")


def test_the_tables_are_current():
    script = runpy.run_path(str(DOCS / "generate_ops.py"))
    assert {name for _, name, _ in script["GENERATED"].findall(PAGE)} == set(script["SECTIONS"])
    assert script["regenerated"](PAGE) == PAGE, "run: python docs/generate_ops.py"


def test_the_example_rule_is_listed_as_an_assumption(tmp_path):
    (tmp_path / "model.py").write_text(PAGE.partition("```python\n")[2].partition("```")[0], "utf-8")
    network = certgsvd.load(f"{tmp_path}/model.py:build", input_shape=(4,), untrained=True)
    assert "this Sine has a Lipschitz constant L of at most 2," in network.graph.assumptions[-1]
