"""The zip around a certificate, with limits that keep a small file from filling the memory."""

import io
import zipfile
from collections.abc import Mapping
from typing import BinaryIO

from certgsvd.core.errors import InputError, InvalidCertificate

CLAIM, TENSORS = "claim.json", "tensors.safetensors"
MOST_BYTES = {CLAIM: 2**28, TENSORS: 2**33}
# A member may unpack to FREE_BYTES, plus MOST_EXPANSION times the size of the whole file.
FREE_BYTES, MOST_EXPANSION = 2**22, 32


def pack(members: Mapping[str, bytes]) -> bytes:
    """Deflated, unless that would shrink a member by more than `unpack` accepts."""
    for name, content in members.items():
        if len(content) > MOST_BYTES[name]:
            raise InputError(f"the certificate would pass {MOST_BYTES[name]:,} bytes; use fewer samples")
    packed = _zipped(members, zipfile.ZIP_DEFLATED)
    fits = all(len(content) <= _limit(name, len(packed)) for name, content in members.items())
    return packed if fits else _zipped(members, zipfile.ZIP_STORED)


def unpack(file: BinaryIO, name: str) -> bytes:
    limit = _limit(name, file.seek(0, io.SEEK_END))
    with zipfile.ZipFile(file) as archive:
        if archive.namelist().count(name) != 1:
            raise InvalidCertificate(f"it does not hold exactly one {name}")
        info = archive.getinfo(name)
        # zipfile puts no limit on what the other methods unpack at once.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidCertificate(f"its {name} is neither stored nor deflated")
        if info.file_size > limit:
            raise InvalidCertificate(
                f"its {name} is past the limit of {limit:,} bytes for a file of this size"
            )
        with archive.open(info) as member:
            return member.read(info.file_size)


def _limit(name: str, file_size: int) -> int:
    return min(MOST_BYTES[name], FREE_BYTES + MOST_EXPANSION * file_size)


def _zipped(members: Mapping[str, bytes], method: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            # A ZipInfo has a fixed date, so that the same result gives the same file.
            archive.writestr(zipfile.ZipInfo(name), content, method, compresslevel=1)
    return buffer.getvalue()
