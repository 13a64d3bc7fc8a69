"""The gate's results for a terminal, a program, a test runner and a pull request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding

from certgsvd.gate.run import Result
from certgsvd.reporting import junit
from certgsvd.reporting.documents import finite
from certgsvd.reporting.markdown import escaped, table
from certgsvd.reporting.outline import Table
from certgsvd.reporting.terminal import line

STYLES = {"proved": "green", "refuted": "red", "not proved": "yellow", "error": "red"}


def passed(results: Sequence[Result]) -> bool:
    return {result.verdict for result in results} == {"proved"}


def headline(results: Sequence[Result]) -> str:
    counts = Counter(str(result.verdict) for result in results)
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in STYLES if counts[verdict])
    return f"{'Passed' if passed(results) else 'Failed'}: {parts}."


def for_terminal(results: Sequence[Result]) -> RenderableType:
    lines: list[RenderableType] = []
    for result in results:
        lines.append(
            line(f"{result.verdict:<12}{result.model}: {result.requirement}", STYLES[result.verdict])
        )
        lines.append(Padding(line(result.message), (0, 0, 0, 12), expand=False))
    return Group(*lines, *map(line, _remarks(results)), line(headline(results), "bold"))


def as_document(results: Sequence[Result]) -> dict[str, Any]:
    rows = [
        {key: finite(value) if isinstance(value, float) else value for key, value in asdict(result).items()}
        for result in results
    ]
    return {"passed": passed(results), "results": rows}


def as_junit(results: Sequence[Result]) -> bytes:
    return junit.document(
        [junit.Case(r.model, r.requirement, r.verdict, r.message, r.seconds, _remarks([r])) for r in results]
    )


def as_markdown(results: Sequence[Result]) -> str:
    rows = [[r.verdict, r.model, r.requirement, r.message] for r in results]
    grid = table(Table("", ["Verdict", "Model", "Requirement", "Finding"], rows, text_columns=4))
    remarks = [f"- {escaped(sentence)}" for sentence in _remarks(results)]
    lines = ["", f"### certgsvd check. {headline(results)}", "", grid, "", *remarks]
    return "\n".join(lines) + "\n"


def _remarks(results: Sequence[Result]) -> list[str]:
    notes = [f"Note on {r.model}: {said}" for r in results for said in r.notes]
    assumed = [f"Assumed of {r.model}: {said}" for r in results for said in r.assumptions]
    return list(dict.fromkeys([*notes, *assumed]))
