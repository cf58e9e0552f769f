"""A table's files, on a local disk or in an object store."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pyarrow import fs

_ID_PREFIX_LENGTH = 14


@dataclass(frozen=True)
class Storage:
    resolve: Callable[[str], tuple[fs.FileSystem, str]]
    """Maps a path, as the table's metadata spells it, to its file system and its path there."""
    data_directory: str
    """Empty, or ends in a slash."""
    table_id: str
    write_buffer_bytes: int | None = None

    def generate_file_id(self) -> str:
        """Return a UUID for a file's name. Some catalogs accept only the conventional names, which contain one."""
        return self._get_id_prefix() + str(uuid.uuid4())[_ID_PREFIX_LENGTH:]

    def is_own_file(self, path: str) -> bool:
        """Return whether the sink wrote `path` for this table. Only such a file is deleted as an orphan."""
        return self._get_id_prefix() in path.rpartition("/")[2]

    def generate_data_path(self, suffix: str) -> str:
        return f"{self.data_directory}scd-{self.generate_file_id()}{suffix}"

    def open_input(self, path: str) -> Any:
        filesystem, resolved_path = self.resolve(path)
        return filesystem.open_input_file(resolved_path)

    def open_output(self, path: str) -> Any:
        filesystem, resolved_path = self.resolve(path)
        if isinstance(filesystem, fs.LocalFileSystem):
            filesystem.create_dir(resolved_path.rpartition("/")[0])
        return filesystem.open_output_stream(resolved_path, buffer_size=self.write_buffer_bytes)

    def delete_file(self, path: str) -> None:
        filesystem, resolved_path = self.resolve(path)
        with suppress(FileNotFoundError):
            filesystem.delete_file(resolved_path)

    def list_files(self, directory: str) -> dict[str, float]:
        """Return the Unix modification time of each file under `directory`, by path."""
        filesystem, root = self.resolve(directory)
        root = root.rstrip("/")
        return {
            directory + file.path.removeprefix(root).lstrip("/"): file.mtime_ns / 1e9
            for file in filesystem.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
            if file.is_file
        }

    def _get_id_prefix(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.table_id))[:_ID_PREFIX_LENGTH]
