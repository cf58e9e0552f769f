"""Parses database URLs in SQLAlchemy's syntax."""

from pathlib import Path
from typing import Any

from scd_stream.errors import UsageError


def parse_server_url(url: str, driver: str, setting_name: str) -> dict[str, Any]:
    """Return the keyword arguments of the driver's `connect`."""
    from sqlalchemy import exc, make_url  # Slow to import, and SQLite and DuckDB do not need it.

    try:
        parsed = make_url(url).set(drivername=driver)
        # After an unescaped @, the rest of a password would be parsed as the host and appear in errors.
        if "@" not in f"{parsed.host}{parsed.database}":
            return dict(parsed.get_dialect()().create_connect_args(parsed)[1])
    except exc.ArgumentError, ValueError:
        pass
    raise UsageError(
        f"{setting_name}: write the URL as scheme://user:password@host:port/database, with @ and / as %40 and %2F."
    )


def parse_file_path(url: str, setting_name: str, must_exist: bool) -> Path:
    path = Path(url.partition(":///")[2])
    if not path.name or path.name == ":memory:":
        raise UsageError(f"{setting_name}: name a file, as in {url.partition(':')[0]}:///warehouse.db.")
    required_path = path if must_exist else path.parent
    if not required_path.exists():
        raise UsageError(f"{setting_name}: {required_path} does not exist. Check the path.")
    return path.absolute()
