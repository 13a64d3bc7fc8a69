"""An outline as GitHub's Markdown, with no pictures, for a pull request."""

import re
from collections.abc import Iterator, Sequence

from certgsvd.reporting.outline import STORED_CLAIMS, Chapter, Section, Table
from certgsvd.reporting.text import printable

# GitHub finds mentions, issue numbers, emoji, formulas and links even in escaped text, but never in code.
_NEEDS_CODE = re.compile(r"[@#$]|:[\w/+-]|www\.|GH-\d|--", re.IGNORECASE)
_SPECIAL = re.compile(r"[\\`*_\[\]<>&~!]")


def escaped(text: str) -> str:
    """Inline Markdown that reads as the text itself."""
    return " ".join(
        _code(word) if _NEEDS_CODE.search(word) else _SPECIAL.sub(r"\\\g<0>", word)
        for word in printable(text).split(" ")
    )


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(word: str) -> str:
    fence, padding = _fence(word, 1), " " * ("`" in word)
    return f"{fence}{padding}{word}{padding}{fence}"


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def table(content: Table) -> str:
    rule = [":--" if column < content.text_columns else "--:" for column in range(len(content.headings))]
    headings, *rows = (
        [escaped(cell).replace("|", r"\|") for cell in row] for row in (content.headings, *content.rows)
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))


def render(chapters: Sequence[Chapter]) -> str:
    parts = ["# certgsvd report", STORED_CLAIMS]
    for chapter in chapters:
        parts += [f"## {escaped(chapter.title)}", escaped(chapter.summary)]
        parts += [f"**Assumed:** {escaped(sentence)}" for sentence in chapter.assumptions]
        for section in chapter.sections:
            parts += _section(section)
    return "\n\n".join(parts) + "\n"


def _section(section: Section) -> Iterator[str]:
    yield f"### {escaped(section.title)}"
    if section.claim:
        yield escaped(section.claim)
    if section.figures:
        yield "\n".join(
            f"- {escaped(figure.label)}: **{escaped(figure.value)}** ({escaped(figure.remark)})"
            for figure in section.figures
        )
    if section.advice:
        yield f"> **{escaped(section.advice.problem)}** {escaped(section.advice.remedy)}"
    yield from (f"Note: {escaped(note)}" for note in section.notes)
    if section.table:
        yield f"**{escaped(section.table.title)}.** {escaped(section.table.caption)}".rstrip()
        yield table(section.table)
    if section.formula:
        yield from ("**The block rules' formula**", _block(section.formula, "text"))
    if section.command:
        yield from ("To prove this claim again:", _block(section.command, "sh"))
