"""Reads the fields and tensors of format 1 into those of today's format."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import TypeAdapter
from torch import Tensor

from certgsvd.core.certificate.digest import digest
from certgsvd.core.certificate.file import Certificate, group
from certgsvd.core.certificate.schema import VERSION, Record, Size
from certgsvd.core.errors import InvalidCertificate
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, OPTIMISED
from certgsvd.search.radii.proofs import RadiusProof, as_stored, batched
from certgsvd.storage.contents import parsed
from certgsvd.storage.format1.details import BlockTable, block_table, eps_of, notes_of

# An anchored ellipsoid proved radii down to this share of its own.
LEAST_SHARE = 0.75


@dataclass(frozen=True, eq=False)
class Unconverted(Certificate):
    """The claim of a format-1 file. Its evidence lacks the decisions that only the model can give."""

    table: BlockTable | None = None


class Probe(Record):
    route: Literal["lipschitz", "crown", "crown-optimized", "anchored-ellipsoid"]
    radius: Size


PROBES = TypeAdapter(list[list[Probe]])


def opened(content: dict[str, Any], tensors: Mapping[str, Tensor]) -> Unconverted:
    """From the JSON and the tensors of a file. It is intact if the file's own seal is."""
    seal = content.get("seal")
    intact = seal == digest([{key: value for key, value in content.items() if key != "seal"}, dict(tensors)])
    fields = {**content, "version": VERSION, "lookback": _lookback(tensors)}
    details = fields.pop("details")
    fields["notes"] = notes_of(details)
    kept = {
        key: value for key, value in tensors.items() if key != "lookback" and not key.startswith("probes/")
    }
    if content["claim"]["kind"] == "radius":
        fields["claim"], proofs = _radius_claim(content["claim"], tensors, fields["lookback"])
        fields["claim"]["eps"] = eps_of(details)
        fields["lookback"], kept = None, kept | proofs
    certificate = parsed(fields, kept)
    certificate = certificate.sealed() if intact else certificate
    return Unconverted(certificate.document, certificate.tensors, block_table(details, certificate.domain))


def _lookback(tensors: Mapping[str, Tensor]) -> int | None:
    stored = tensors.get("lookback")
    if stored is not None and not (stored.shape == (1,) and 1 <= float(stored) < 2**53):
        raise InvalidCertificate("its tensor 'lookback' is damaged")
    return None if stored is None else int(stored)


def _radius_claim(
    claim: dict[str, Any], tensors: Mapping[str, Tensor], lookback: int | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    parameters: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for key, value in group(tensors, "probes/").items():
        *owner, name = key.split("/", 2)
        parameters[tuple(owner)][name] = value
    proofs = [
        [_proof(probe, parameters[str(row), str(slot)], lookback) for slot, probe in enumerate(own)]
        for row, own in enumerate(PROBES.validate_python([sample["probes"] for sample in claim["samples"]]))
    ]
    samples = [
        {key: value for key, value in sample.items() if key != "probes"}
        | {"route": own[0].route if own and sample["radius"] else "none"}
        for sample, own in zip(claim["samples"], proofs, strict=True)
    ]
    records, stored = as_stored(batched(proofs))
    return {**claim, "samples": samples, "proofs": [record.model_dump() for record in records]}, stored


def _proof(probe: Probe, parameters: dict[str, Tensor], lookback: int | None) -> RadiusProof:
    decisions = {}
    if probe.route == ANCHORED:
        decisions = {f"multipliers/{key}": value for key, value in parameters.items()}
        decisions["least_share"] = torch.tensor(LEAST_SHARE, dtype=torch.float64, device="cpu")
    elif probe.route == OPTIMISED:
        decisions = {f"slopes/{key}": value for key, value in parameters.items()}
    return RadiusProof(probe.route, probe.radius, decisions, None if probe.route == CONSTANTS else lookback)
