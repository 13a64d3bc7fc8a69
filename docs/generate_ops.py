"""Rewrites the tables of docs/ops.md from the rule tables. Run: python docs/generate_ops.py"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from certgsvd.core.crown.backward import BACKWARD_RULES
from certgsvd.core.graph.activations import CURVES
from certgsvd.core.lipschitz.rules import BLOCK_RULES
from certgsvd.frontends.onnx.folding import FOLDED_OPS
from certgsvd.frontends.onnx.lowering import LOWERINGS
from certgsvd.frontends.pytorch.lowering import RULES

PAGE = Path(__file__).with_name("ops.md")
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADING = re.compile(r"^## `([a-z0-9-]+)`: (.*)$", re.MULTILINE)


def lemmas() -> dict[str, tuple[str, str]]:
    """The title of each lemma, and a link to its page."""
    return {
        name: (title, f"[`{name}`](../proofs/{page.name})")
        for page in sorted((PAGE.parents[1] / "proofs").glob("*.md"))
        for name, title in HEADING.findall(page.read_text("utf-8"))
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def names(ops: Iterable[str]) -> str:
    return ", ".join(f"`{op}`" for op in sorted(set(ops), key=lambda op: (op.strip("_").lower(), op)))


def paragraph(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False)


def onnx_ops() -> str:
    rows = [("Any tensor", names(LOWERINGS)), ("Constants only", names(FOLDED_OPS - set(LOWERINGS)))]
    return table(("Operands", "Ops"), rows)


def torch_ops() -> str:
    """By their aten names, without overloads. An op whose entry only explains a refusal goes apart."""
    rules = [(op.__name__.partition(".")[0], rule) for op, rule in RULES.items() if op.namespace == "aten"]
    supported = {name for name, rule in rules if rule.problem is None}
    refused = {name for name, _ in rules} - supported
    return "\n\n".join(
        map(paragraph, (f"{names(supported)}.", f"Refused, with the reason: {names(refused)}."))
    )


def activations() -> str:
    by_lemma, known = defaultdict(list), lemmas()
    for kind, curve in CURVES.items():
        by_lemma[curve.lemma].append(kind)
    return table(("Curves", "Lemma"), ((names(kinds), known[lemma][1]) for lemma, kinds in by_lemma.items()))


def graph_ops() -> str:
    known = lemmas()
    rows = (
        (f"`{op.__name__}`", *known[rule.lemma], known[BACKWARD_RULES[op].lemma][1])
        for op, rule in BLOCK_RULES.items()
    )
    return table(("Op", "Block rule", "Its lemma", "Lemma of bound propagation"), rows)


SECTIONS = {"onnx": onnx_ops, "torch": torch_ops, "activations": activations, "graph": graph_ops}


def regenerated(page: str) -> str:
    return GENERATED.sub(lambda found: f"{found[1]}{SECTIONS[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text("utf-8")), "utf-8")
