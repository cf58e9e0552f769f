"""The version of every stored format: RocksDB, the changelog, shard records and the control topic."""

from scd_stream.errors import ScdError

FORMAT_VERSION = 2


def require_readable(version: int, subject: str) -> None:
    if version > FORMAT_VERSION:
        raise ScdError(
            f"{subject} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "A newer scd-stream wrote it: upgrade this one."
        )
