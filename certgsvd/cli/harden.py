from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import certgsvd
from certgsvd.cli.groups import Box, Data, Model, Reading, Work
from certgsvd.cli.outputs import Written
from certgsvd.cli.running import Outcome
from certgsvd.cli.streams import tell
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress, Task


@dataclass(frozen=True)
class Trainable(Model):
    model: Annotated[
        str, Argument(help="A PyTorch model: file.py:factory, module:factory, timm:NAME or hf:NAME.")
    ]
    trust_pickle: Annotated[bool, Option("--trust-pickle", help="Open checkpoints that can run code.")] = (
        False
    )


@dataclass(frozen=True)
class Training:
    task: Annotated[
        Task | None, Option(help="Default: classify with --eps, or if the labels are classes.")
    ] = None
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: 10, or as many as make 1,000 steps.")
    ] = None
    batch_size: Annotated[int, Option(min=1, metavar="N")] = 256
    learning_rate: Annotated[float, Option(metavar="R", help="Adam's, at the peak of its one cycle.")] = 1e-2
    weight: Annotated[
        float, Option(metavar="W", help="Train for W times --eps. More gives up accuracy for robustness.")
    ] = 1.0
    held_out_count: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Default: all of --held-out, or a tenth of the data, up to 1,000."),
    ] = None


def _check_weights(path: Path) -> Path:
    from certgsvd.training.weights import check_weights_path

    return check_weights_path(path)


def harden(
    model: Trainable,
    data: Data,
    training: Training,
    reading: Reading,
    work: Work,
    progress: Progress,
    output: Annotated[
        Path,
        Written(_check_weights),
        Option("-o", "--output", metavar="WEIGHTS", help="A .safetensors or .pt file, written each epoch."),
    ],
    eps: Annotated[float | None, Option(metavar="E", help="Train for L2 radii of this size.")] = None,
    bound: Annotated[
        float | None,
        Option(
            "--max", metavar="L", help="Train for an L2 Lipschitz bound; exit with 1 unless it is proved."
        ),
    ] = None,
    held_out: Annotated[
        Path | None, Option(metavar="FILE", help="The samples to certify. Default: some of the data.")
    ] = None,
    box: Box = None,
) -> Outcome:
    """Fine-tune a PyTorch model until it certifies, and compare it before and after on held-out samples."""
    import torch

    from certgsvd.frontends.locating import ModelFile, located
    from certgsvd.gate import vacuity
    from certgsvd.reporting import hardening
    from certgsvd.reporting.advice import Tried

    samples = _stored(data, model, reading)
    unseen = held_out and _stored(replace(data, data=held_out, limit=None), model, reading)
    stamp = _stamp(output)
    with model.loaded_by(located) as found:
        if isinstance(found, ModelFile):
            raise InputError(
                f"{found.path} is a finished graph, which cannot be trained; give the PyTorch model that it "
                "came from, as file.py:factory with --weights"
            )
        domain = certgsvd.Domain(*box or ())
        if bound is not None:
            vacuity.require_two_points(domain.fitted(tuple(found.shape)))
        try:
            result = certgsvd.harden(
                found.module,
                torch.zeros(1, *found.shape),
                samples,
                eps=eps,
                limit=bound,
                held_out=unseen,
                path=output,
                # As every other command will load them.
                load=lambda weights: replace(model, weights=weights or model.weights).load(),
                domain=domain,
                progress=progress,
                **vars(found.ports) | vars(training) | vars(reading) | vars(work),
            )
        except BaseException:
            if _stamp(output) != stamp:
                tell(f"certgsvd: {output} holds the last whole epoch. To go on, pass it as --weights")
            raise
    holds = bound is None or result.after.bound.verdict(bound) == "proved"
    display = hardening.for_terminal(result, output, Tried(work.effort))
    return Outcome(hardening.as_document(result, output), display, holds)


def _stored(data: Data, model: Model, reading: Reading) -> Any:
    """Samples and labels to which `reading` has yet to be applied."""
    from certgsvd.frontends.data.mapped import open_samples

    if not data.data.is_dir():
        return open_samples(data.data, data.label_column, data.limit)
    if reading.layout:
        raise InputError("--layout is for files of arrays; a folder's images have their own")
    samples = data.read(model.load(), replace(reading, scale=None if reading.scale is None else 1))
    return samples.x, samples.y


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
