"""Wording that every format shares, and users' text made safe to show. Imports nothing heavy."""

from collections.abc import Iterable

ROWS_SHOWN, NAME_SHOWN = 10, 80


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a layer's name cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def clipped(text: str, most: int) -> str:
    """At most that many printable characters. The middle goes, since names differ at their ends."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[-(most // 2) :]}"


def one_by_one(block: str) -> str:
    """A block's layers, or its ops, which a certificate joins with plus signs."""
    return block.replace("+", ", ")


def omissions(vnnlib: object, limit: int | None) -> list[str]:
    """What the options of those names leave out of the files that were given."""
    notes = []
    if vnnlib:
        notes.append(
            f"Only the input box of {vnnlib} was used. Its output constraints were ignored, "
            "so this neither proves nor refutes its property."
        )
    if limit:
        notes.append(f"The limit of {limit} leaves out any later samples of the data file.")
    return notes


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%"


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or f'{one}s'}"


def assumed(assumptions: Iterable[str]) -> list[str]:
    return [f"Assumed: {sentence}" for sentence in assumptions]
