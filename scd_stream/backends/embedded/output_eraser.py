"""Removes erased values from the output files, in one pass over each.

A line is overwritten in place and padded with spaces, so every reader's byte offset stays valid. The writes go through
a journal, because a line that a crash had torn could not be parsed again.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec
from msgspec import Raw

from scd_stream.common.atomic_file import open_atomically
from scd_stream.common.serde import build_unpacker, pack
from scd_stream.config import Config
from scd_stream.engine.erasures import ERASED_MESSAGE
from scd_stream.engine.message_owners import Message, MessageOwners
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import ScdError
from scd_stream.history.eraser import Eraser

_BATCH_BYTES = 4 << 20
_NULL = Raw(b"null")
_INVALID_FIELDS = {"message": Raw(msgspec.json.encode(ERASED_MESSAGE))} | dict.fromkeys(
    ("text", "raw", "key", "size"), _NULL
)
_Patches = list[tuple[int, bytes]]
"""File offsets, and the lines to write there."""
_unpack_journal = build_unpacker(tuple[str, _Patches])
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def erase_outputs(config: Config, state_reader: StateReader) -> None:
    """Apply all erasures of `state_reader` to the files in `outputs.dir`. After a crash, call it again."""
    journal_path = state_reader.database.directory / "erasure-journal"
    owners = MessageOwners(config, state_reader.schemas, state_reader.find_erasers)
    try:
        if journal_path.exists():
            name, patches = _unpack_journal(journal_path.read_bytes())
            _write_patches(config.outputs.dir / name, patches)
        for path in list_output_files(config):
            for patches in _iter_patches(path, owners):
                with open_atomically(journal_path) as journal:
                    journal.write(pack((path.name, patches)))
                _write_patches(path, patches)
        journal_path.unlink(missing_ok=True)
    except OSError as error:
        raise ScdError(
            f"Cannot erase the values in {error.filename or config.outputs.dir}: {error.strerror}. "
            "Fix that, and run the command again."
        ) from None


def list_output_files(config: Config) -> list[Path]:
    """Include rotated files, and those of earlier settings. `changes` is first, as `MessageOwners` requires."""
    changes_name = config.get_output_file(config.get_output_topic("changes")).name
    paths = filter(Path.is_file, config.outputs.dir.glob("*.jsonl*"))
    return sorted(paths, key=lambda path: (not path.name.startswith(changes_name), path))


def iter_line_batches(path: Path) -> Iterator[list[bytes]]:
    """Yield nothing for a file that is not JSON Lines, such as a compressed one."""
    with path.open("rb") as file:
        is_json = file.peek(1).startswith(b"{")
        while is_json and (lines := file.readlines(_BATCH_BYTES)):
            yield lines


def _iter_patches(path: Path, owners: MessageOwners) -> Iterator[_Patches]:
    offset = 0
    for lines in iter_line_batches(path):
        offsets = list(accumulate(map(len, lines), initial=offset))
        offset = offsets[-1]
        patches = [
            (offsets[index], patched)
            for index, message, eraser in owners.find_erased(lines)
            if (patched := _erase_line(lines[index], message, eraser)) != lines[index]
        ]
        if patches:
            yield patches


def _erase_line(line: bytes, message: Message, eraser: Eraser) -> bytes:
    """Omit the fields whose replacements make the line too long, as `null` does for `7`. Readers take them as null."""
    fields, length = _decode_fields(line), len(line.rstrip(b"\n"))
    replacements = _INVALID_FIELDS if message["_output"] == "invalid" else _encode_replacements(eraser)
    growths = {name: len(value) - len(fields[name]) for name, value in replacements.items() if name in fields}
    fields |= {name: replacements[name] for name in growths}
    omissions = sorted(growths, key=growths.__getitem__)
    while len(patched := msgspec.json.encode(fields)) > length:
        del fields[omissions.pop()]
    return patched.ljust(length) + line[length:]


def _encode_replacements(eraser: Eraser) -> dict[str, Raw]:
    return {
        schema_column.name: Raw(value)
        if value is not None and schema_column.column.type == "json"
        else Raw(msgspec.json.encode(value))
        for schema_column, value in eraser.list_replacements()
    }


def _write_patches(path: Path, patches: _Patches) -> None:
    with suppress(FileNotFoundError), path.open("r+b") as file:
        for offset, line in patches:
            file.seek(offset)
            file.write(line)
        file.flush()
        os.fsync(file.fileno())
