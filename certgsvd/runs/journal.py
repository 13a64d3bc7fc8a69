"""Keeps a run's finished chunks on disk. Nothing read back counts until it has been proved again."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import filelock
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from certgsvd.core.certificate.digest import digest
from certgsvd.core.certificate.schema import ProofBatch
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.core.radii.counterexamples import distances_to
from certgsvd.core.radii.routes import proved_radii, stored_batches
from certgsvd.files import PARTIAL_FILES, Limit, check_writable, reading, write_whole
from certgsvd.runs.findings import Findings
from certgsvd.runs.job import Chunk, Job
from certgsvd.search.radii.proofs import as_stored, batched, by_sample
from certgsvd.storage.archive import MOST_BYTES, TENSORS

RECORDS = TypeAdapter(tuple[list[ProofBatch], list[str]])
LIMIT = Limit(MOST_BYTES[TENSORS], "it is no chunk of a certificate")
# What a file that is missing, or is not a chunk of this run, can raise.
UNUSABLE = (
    safetensors.SafetensorError,
    IndexError,
    KeyError,
    ValueError,
    RuntimeError,
    InputError,
    ProofFailure,
)


class Journal:
    """A folder with a subfolder for each run, named by a digest of all that its results depend on.

    As a context, it shuts out other runs, and is cleared if all goes well. Otherwise it keeps what is
    finished, but no empty folder.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.resumed = 0
        self._files: dict[int, Path] = {}
        # The system releases it when a run is killed.
        self._lock = filelock.FileLock(self.folder / "lock", blocking=False)

    def __enter__(self) -> Self:
        with self._keeping():
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"another run is using {self.folder}; wait for it to end, or give -o another name"
                ) from None
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            self.clear()
        # Removed while it is held, so that it is never another run's lock that goes.
        with contextlib.suppress(OSError):
            Path(self._lock.lock_file).unlink()
        self._lock.release()
        self._remove_empty_folders()

    def resume(self, job: Job, chunks: Sequence[Chunk]) -> dict[int, Findings]:
        """Start on that run, and return its sound chunks by their first samples."""
        key = digest([job.identity, [vars(chunk) for chunk in chunks]]).removeprefix("sha256:")[:32]
        self._files = {chunk.first: self.folder / key / f"{chunk.first}.safetensors" for chunk in chunks}
        with self._keeping():
            (self.folder / key).mkdir(parents=True, exist_ok=True)
        for file in filter(Path.exists, self._files.values()):
            check_writable(file)
        found = {}
        for chunk in chunks:
            with contextlib.suppress(*UNUSABLE):
                found[chunk.first] = _proved_again(job, chunk, _read(self._files[chunk.first], chunk))
        self.resumed = sum(len(part.radius) for part in found.values())
        return found

    def save(self, chunk: Chunk, found: Findings) -> None:
        records, tensors = as_stored(batched(found.proofs))
        tensors |= {name: value for name, value in vars(found).items() if isinstance(value, Tensor)}
        tensors["records"] = _as_tensor(RECORDS.dump_json((records, found.method)))
        tensors = {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
        file = self._files[chunk.first]
        write_whole(file, safetensors.torch.save({**tensors, "seal": _seal(file, tensors)}))

    def clear(self) -> None:
        """Remove the last run's own files, and then the folders if they are empty."""
        with contextlib.suppress(OSError):
            for file in self._files.values():
                file.unlink(missing_ok=True)
            for run in self._runs():
                for partial in run.glob(PARTIAL_FILES):
                    partial.unlink()
        self._remove_empty_folders()

    def _runs(self) -> set[Path]:
        return {file.parent for file in self._files.values()}

    def _remove_empty_folders(self) -> None:
        for folder in (*self._runs(), self.folder):
            with contextlib.suppress(OSError):
                folder.rmdir()

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot keep finished samples in {self.folder} ({error.strerror}); use another name"
            ) from error


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _seal(file: Path, tensors: dict[str, Tensor]) -> Tensor:
    """Covers the file's place too, which names the run and the chunk."""
    return _as_tensor(digest([file.parent.name, file.name, tensors]).encode())


def _read(file: Path, chunk: Chunk) -> Findings:
    with reading(file, LIMIT):
        tensors = safetensors.torch.load(file.read_bytes())
    if not torch.equal(tensors.pop("seal"), _seal(file, tensors)):
        raise ProofFailure("the chunk is damaged")
    records, methods = RECORDS.validate_json(tensors["records"].numpy().tobytes())
    proofs = [
        sorted(own, key=lambda proof: proof.route != method)
        for own, method in zip(
            by_sample(stored_batches(records, tensors, len(chunk.x)), len(chunk.x)), methods, strict=True
        )
    ]
    classes = (tensors[name] for name in ("label", "predicted"))
    radii = (tensors[name].double().view(len(proofs)) for name in ("radius", "attack_radius"))
    return Findings(*classes, *radii, tensors["counterexamples"].double().view_as(chunk.x), proofs)  # type: ignore[call-arg, arg-type]


@torch.no_grad()
def _proved_again(job: Job, chunk: Chunk, found: Findings) -> Findings:
    query = job.query
    x, labels, predicted, _ = job.classified(chunk)
    radii = proved_radii(query, x, labels, batched(found.proofs)).cpu()
    distances = distances_to(
        query.classifier, x, labels, found.counterexamples, query.norm, query.domain
    ).cpu()
    pairs = (found.label, labels.cpu()), (found.predicted, predicted.cpu())
    if not all(kept.dtype == own.dtype and torch.equal(kept, own) for kept, own in pairs):
        raise ProofFailure("the chunk has other labels or predictions")
    correct = found.correct
    holds = (
        (found.radius >= 0)
        & (found.radius <= radii.where(correct, 0))
        & (found.attack_radius >= distances.where(correct, 0) * (1 - 1e-9))
        & (found.attack_radius <= torch.where(correct, math.inf, 0))
    )
    if not holds.all():
        raise ProofFailure("the chunk claims more than it proves")
    return found
