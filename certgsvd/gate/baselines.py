"""Reads the figure to beat from an earlier certificate, if that answers the same question."""

from decimal import Decimal
from typing import TypeVar

import torch

from certgsvd.analyses.lipschitz.analysis import STOPPED_EARLY
from certgsvd.core.certificate.digest import digest
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import LipschitzClaim, RadiusClaim
from certgsvd.core.errors import InputError, InvalidCertificate
from certgsvd.core.options import Task
from certgsvd.domains import in_words
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.question import Question
from certgsvd.gate.requirements import RadiusBaseline
from certgsvd.reporting.scope import normalisation
from certgsvd.storage.certificates import read_certificate

Claim = TypeVar("Claim", LipschitzClaim, RadiusClaim)


def stored_bound(path: str, norm: str, candidate: Candidate) -> Decimal:
    claim = _read(path, LipschitzClaim, candidate)[1]
    _same(claim.norm == norm, path, f"norm ({claim.norm}, not {norm})")
    return Decimal(claim.upper)


def stored_radii(wanted: RadiusBaseline, candidate: Candidate, question: Question) -> list[float]:
    path, x, labels = wanted.radius_baseline, question.x, question.labels
    certificate, claim = _read(path, RadiusClaim, candidate)
    _same(claim.norm == wanted.norm, path, f"norm ({claim.norm}, not {wanted.norm})")
    arithmetic = question.arithmetic
    _same(claim.arithmetic == arithmetic, path, f"arithmetic ({claim.arithmetic}, not {arithmetic})")
    # A certificate that records no rule took the largest output, or the sign of a single logit.
    plain = question.rule.task == Task.CLASSIFY and question.threshold is None
    _same(claim.rule == question.rule if claim.rule else plain, path, f"decision rule (here {question.rule})")
    _same(len(claim.samples) == len(x), path, f"data set ({len(claim.samples)} samples, not {len(x)})")
    stored = certificate.tensors.get("samples")
    _same(stored is not None and torch.equal(stored.double(), x), path, "data set (the samples differ)")
    made = f"question (it was made {'with' if claim.labelled else 'without'} labels)"
    _same(claim.labelled in (None, labels is not None), path, made)
    expected = [sample.predicted for sample in claim.samples] if labels is None else labels.tolist()
    _same([sample.label for sample in claim.samples] == expected, path, "data set (the labels differ)")
    # A search that aims at one eps leaves the radii short of what can be proved elsewhere.
    eps = claim.eps
    if any(sample.eps for sample in claim.samples):
        raise InputError(
            f"the baseline {path} was made with an eps for each sample; write it with one or none"
        )
    if eps not in (None, wanted.eps):
        figure = f"the share at eps {wanted.eps}" if wanted.eps else "the mean radius"
        raise InputError(
            f"the baseline {path} was made to decide eps {eps}, so it understates {figure}; give the "
            f"requirement eps = {eps}, or write the baseline again with no eps"
        )
    return [sample.radius for sample in claim.samples]


def _read(path: str, kind: type[Claim], candidate: Candidate) -> tuple[Certificate, Claim]:
    try:
        certificate = read_certificate(path)
        if not certificate.is_intact:
            raise InvalidCertificate("it was changed after it was written")
        domain = certificate.domain
    except InvalidCertificate as error:
        raise InputError(f"the baseline {path} cannot be used: {error}; write it again with -o") from error
    claim, subject, network = certificate.document.claim, certificate.document.model, candidate.network
    if not isinstance(claim, kind):
        wanted = kind.model_fields["kind"].default
        raise InputError(f"the baseline {path} is a {claim.kind} certificate; give a {wanted} certificate")
    sizes = tuple(subject.input_shape), subject.outputs
    _same(sizes == (network.input_shape, network.output_size), path, "input shape or number of outputs")
    same_units = normalisation(subject.mean, subject.std) == normalisation(network.mean, network.std)
    _same(same_units, path, f"normalisation (mean {subject.mean or 0} and std {subject.std or 1})")
    own = candidate.fitted_domain
    # Earlier releases did not mark the decimals that a property pins, but stored the same box for them.
    stored, asked = (digest(vars(either) | {"pinned": None}) for either in (domain, own))
    _same(stored == asked, path, f"domain ({in_words(domain)})")
    if STOPPED_EARLY in certificate.document.notes:
        raise InputError(
            f"the baseline {path} proves only what an earlier requirement asked, so a worse model could "
            f"pass; write one with certgsvd {claim.kind} -o"
        )
    return certificate, claim


def _same(holds: bool, path: str, what: str) -> None:
    if not holds:
        raise InputError(
            f"the baseline {path} is for another {what}; write it again with this requirement's settings"
        )
