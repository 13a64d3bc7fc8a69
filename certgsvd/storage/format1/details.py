"""What is kept of format 1's free `details`: the notes, eps, and the figures that can be checked."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from certgsvd.core.certificate.schema import DecimalText, Record
from certgsvd.core.errors import InvalidCertificate
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.ops import LINEAR
from certgsvd.core.lipschitz.figures import rounds_to

DECADES_ROUNDING = 1e-4


class BlockRow(Record):
    name: str
    op: str
    bound: DecimalText
    decades: float


class _Details(Record):
    block_bound: DecimalText
    blocks: list[BlockRow]


@dataclass(frozen=True)
class BlockTable:
    """Unless `complete`, only the bounds of linear blocks are checked, and may be shown.

    That is so on a bounded domain, where the other figures rest on ranges that a later release may tighten.
    """

    rows: Sequence[BlockRow]
    total: str
    complete: bool

    def is_checked(self, row: BlockRow) -> bool:
        return self.complete or set(row.op.split("+")) <= {op.__name__ for op in LINEAR}

    def require(self, rows: Sequence[BlockRow], total: str) -> None:
        """InvalidCertificate unless the table agrees with those rows and that block bound of the model."""
        if len(rows) != len(self.rows) or (self.complete and not rounds_to(self.total, total, len(rows))):
            raise InvalidCertificate("its block bound is not the model's")
        for said, own in zip(self.rows, rows, strict=True):
            if (
                said.op != own.op
                or (self.is_checked(said) and not rounds_to(said.bound, own.bound, 1))
                or (self.complete and not abs(said.decades - own.decades) <= DECADES_ROUNDING)
            ):
                raise InvalidCertificate(f"its figures for layer '{own.name}' are not the model's")


def notes_of(details: Mapping[str, Any]) -> list[str]:
    notes = details.get("notes")
    return [note for note in notes if isinstance(note, str)] if isinstance(notes, list) else []


def eps_of(details: Mapping[str, Any]) -> float | None:
    eps = details.get("eps")
    return float(eps) if isinstance(eps, int | float) and 0 < eps <= sys.float_info.max else None


def block_table(details: Mapping[str, Any], domain: Domain) -> BlockTable | None:
    """None where the details hold no such table."""
    try:
        read = _Details.model_validate({key: details.get(key) for key in _Details.model_fields})
    except ValidationError:
        return None
    return BlockTable(read.blocks, read.block_bound, not domain.is_bounded)
