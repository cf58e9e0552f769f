"""The archive file. Its structs are a stored format: only add fields, with defaults.

    magic, archive format version (4 bytes), manifest block, chunk blocks..., SHA-256 of all preceding bytes

A block is a length (4 bytes) and a Zstandard frame of MessagePack. Every version keeps the magic, the version and
the checksum at these positions.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from scd_stream.common.atomic_file import open_atomically
from scd_stream.common.os_resources import describe_os_error
from scd_stream.common.serde import pack
from scd_stream.errors import UsageError
from scd_stream.model.format_version import require_readable

ARCHIVE_VERSION = 1
_MAGIC = b"scd-stream backup\n"
_HEADER_BYTES = len(_MAGIC) + 4
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_READ_BYTES = 1 << 20


class Manifest(Struct):
    name: str
    time: int
    """When the backup started, in microseconds."""
    format: int
    """The format version of the records."""
    control_records: dict[str, bytes]
    sequences: list[int]
    """Each shard's last `_seq`."""
    next_key: int
    """Above every surrogate key that was allocated."""
    cutover: int
    member_count: int
    row_count: int
    table_next_key: int = 0
    """Like `next_key`, for the rows of joined tables, whose keys are not published."""


class Chunk(Struct):
    """Records of one prefix. Their keys have neither the shard id nor the prefix."""

    prefix: bytes
    keys: list[bytes]
    values: list[bytes]
    member_totals: list[tuple[int, int, int]] = []
    """For member states: each member's counts of rows, current rows and inferred current rows."""
    root: bytes = b""
    """The root of a joined table's nested store, or empty for the dimension's own records."""


def write_archive(path: Path, manifest: Manifest, chunks: Iterable[Chunk]) -> None:
    """Replace `path` atomically. Raises UsageError if it is a file with other content than a backup."""
    checksum = hashlib.sha256()
    blocks = (zstd.compress(pack(item), 1) for item in chain([manifest], chunks))
    try:
        _require_replaceable(path)
        with open_atomically(path) as file:
            for data in chain([_MAGIC + ARCHIVE_VERSION.to_bytes(4)], (len(b).to_bytes(4) + b for b in blocks)):
                checksum.update(data)
                file.write(data)
            file.write(checksum.digest())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {describe_os_error(error, 'Choose another file.')}") from None


def _require_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if not _MAGIC.startswith(file.read(len(_MAGIC))):
                raise UsageError(f"{path} exists and is not an scd-stream backup. Choose another file, or delete it.")


class Archive:
    """An archive whose checksum has been verified. Every method raises UsageError if the content is invalid."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._content_end = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
        header = file.read(_HEADER_BYTES)
        if not header.startswith(_MAGIC):
            raise UsageError(f"{path} is not an scd-stream backup. Pass a file that `scd-stream backup` wrote.")
        self.checksum = self._verify_checksum()
        if (version := int.from_bytes(header[len(_MAGIC) :])) > ARCHIVE_VERSION:
            raise UsageError(
                f"{path} has archive format {version}, and this release reads up to {ARCHIVE_VERSION}. "
                "A newer scd-stream wrote it: upgrade this one."
            )
        file.seek(_HEADER_BYTES)
        self.manifest = self._read_block(Manifest)
        require_readable(self.manifest.format, f"The state in {path}")

    @property
    def fraction_read(self) -> float:
        return self._file.tell() / self._content_end

    def iter_chunks(self) -> Iterator[Chunk]:
        """Call it once."""
        while self._file.tell() < self._content_end:
            yield self._read_block(Chunk)

    def _verify_checksum(self) -> str:
        checksum = hashlib.sha256()
        self._file.seek(0)
        for start in range(0, self._content_end, _READ_BYTES):
            checksum.update(self._file.read(min(_READ_BYTES, self._content_end - start)))
        if self._file.read() != checksum.digest():
            raise self._build_error("its checksum does not match")
        return checksum.hexdigest()

    def _read_block[T](self, block_type: type[T]) -> T:
        offset = self._file.tell()
        try:
            block = self._file.read(int.from_bytes(self._file.read(4)))
            return msgspec.msgpack.decode(zstd.decompress(block), type=block_type)
        except OSError, zstd.ZstdError, msgspec.DecodeError:
            raise self._build_error(f"the block at byte {offset} is unreadable") from None

    def _build_error(self, problem: str) -> UsageError:
        return UsageError(f"{self._path} is truncated or corrupt: {problem}. Copy it again, or use another backup.")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    if not path.is_file():
        raise UsageError(f"{path} does not exist, or is not a regular file. Pass the path of a backup.")
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {describe_os_error(error, 'Check its permissions.')}") from None
    with file:
        yield Archive(path, file)
