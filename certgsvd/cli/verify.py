from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import certgsvd
from certgsvd.cli.groups import Device, Model
from certgsvd.cli.outputs import FILE
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InvalidCertificate
from certgsvd.core.options import Progress

VERDICTS = {"property": "proved", "refutation": "refuted"}


def verify(
    certificate: Annotated[Path, Argument(help="A file that -o wrote.")],
    model: Model,
    progress: Progress,
    device: Device = "auto",
    property: Annotated[
        Path | None, Option(metavar="FILE", help="Exit with 1 unless it proves this VNN-LIB property.")
    ] = None,
    output: Annotated[
        Path | None,
        FILE,
        Option("-o", "--output", metavar="FILE", help="If it is valid, write it here in the newest format."),
    ] = None,
) -> Outcome:
    """Prove a stored certificate again, with no search."""
    from certgsvd.frontends.published import WITHOUT_DEFAULT
    from certgsvd.frontends.sources import NO_WEIGHTS, PARTLY_UNTRAINED
    from certgsvd.reporting.claims import statement
    from certgsvd.reporting.terminal import line
    from certgsvd.storage.certificates import read_certificate

    try:
        stored = read_certificate(certificate)
        subject = stored.document.model
        hints = {"input_shape": subject.input_shape, "mean": subject.mean, "std": subject.std}
        missing: dict[str, Any] = {
            key: ",".join(map(repr, values))
            for key, values in hints.items()
            if values and not getattr(model, key)
        }
        # Random weights are meant if the certificate says that it is about such.
        if {NO_WEIGHTS, PARTLY_UNTRAINED} & set(subject.assumptions):
            model = replace(model, untrained=True)
        network = _load(model, replace(model, **missing))
        verified = certgsvd.verify(stored, network, property=property, device=device, progress=progress)
    except InvalidCertificate as invalid:
        return Outcome({"valid": False, "reason": str(invalid)}, line(f"Invalid: {invalid}.", "red"), False)
    if output:
        verified.save(output)
    bare = network.default_normalization and subject.mean is None
    reason = f"{statement(stored)} {WITHOUT_DEFAULT}" if bare else statement(stored)
    document, verdict = {"valid": True, "reason": reason}, VERDICTS.get(stored.document.claim.kind)
    if verdict:
        document["verdict"] = verdict
    if property:
        document["reason"] = reason = f"It is about the property in {property}. {reason}"
    shown = line(f"Valid. {reason}", "yellow" if verdict == "refuted" else "green")
    return Outcome(document, shown, not property or verdict == "proved")


def _load(given: Model, completed: Model) -> "certgsvd.Network":
    """The model as the certificate says to load it. If only that fails, the certificate is about another."""
    try:
        return completed.load()
    except certgsvd.InputError as error:
        try:
            return given.load()
        except certgsvd.InputError:
            raise error from None
