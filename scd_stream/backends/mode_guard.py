"""Guards against recreating a dimension by adding or removing [kafka], which would reassign its surrogate keys."""

from scd_stream.config import Config
from scd_stream.errors import UsageError


def require_no_embedded_dimension(config: Config) -> None:
    """Call before a dimension is created on Kafka."""
    directory = config.state.dir / config.name
    if (directory / "db").exists():
        raise UsageError(
            f"kafka: {directory} holds the embedded dimension {config.name}. With [kafka], a new dimension would "
            "start empty and issue its surrogate keys again. To keep the keys, `backup` without [kafka], and "
            "`restore` the file with [kafka]. To start empty, change `name` or state.dir."
        )


def require_no_worker_cache(config: Config) -> None:
    """Call before an embedded dimension is created."""
    for directory in sorted(config.state.dir.glob(f"{config.name}.cache-*/worker")):
        raise UsageError(
            f"kafka: the table is missing, but {directory.parent} is a worker's cache of the dimension {config.name} "
            "on Kafka. Without [kafka], a new dimension would start empty and issue its surrogate keys again. Restore "
            "[kafka]. To keep the keys in embedded mode, `backup` with [kafka], and `restore` the "
            "file without [kafka]. To start empty, change `name` or state.dir."
        )
