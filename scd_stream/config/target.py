"""The settings of the table that `apply` writes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, SecretStr, ValidationInfo, field_validator, model_validator

from scd_stream.config.base import SECOND, Duration, Section, get_config_directory, parse_duration

ORPHAN_AGE_SECONDS = 86_400
"""An uncommitted data file is deleted at this age. A younger one may belong to a commit that is in progress."""
_MAINTENANCE_DELAY_SECONDS = 7200
"""Covers the intervals between maintenance runs, and Delta's rounding of the retention up to whole hours."""
_REQUIRED_SETTINGS = {"sql": ("url", "table"), "delta": ("url",), "iceberg": ("table", "catalog")}
_OPTIONAL_SETTINGS = {
    "sql": ("replace_nul",),
    "delta": ("storage", "retention"),
    "iceberg": ("retention", "purge_interval"),
}


def _resolve_database_path(url: SecretStr, info: ValidationInfo) -> SecretStr:
    scheme, slashes, path = url.get_secret_value().partition(":///")
    if slashes and scheme.split("+")[0] in ("sqlite", "duckdb"):
        return SecretStr(f"{scheme}:///{get_config_directory(info) / path}")
    return url


def _resolve_location(location: SecretStr, info: ValidationInfo) -> SecretStr:
    text = location.get_secret_value()
    if "://" in text or not text:
        return location
    return SecretStr(str((get_config_directory(info) / Path(text).expanduser()).absolute()))


def _format_property(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool | int | float) else value


DatabaseUrl = Annotated[SecretStr, AfterValidator(_resolve_database_path)]
LibraryProperties = dict[
    str, Annotated[SecretStr, BeforeValidator(_format_property, json_schema_input_type=str | bool | float)]
]


def reveal_secrets(properties: LibraryProperties) -> dict[str, str]:
    return {name: value.get_secret_value() for name, value in properties.items()}


class Target(Section):
    """The table that `apply` keeps synchronized with the dimension: in a SQL database, or in a lakehouse."""

    format: Literal["sql", "delta", "iceberg"] = "sql"
    """The kind of table. `sql` needs `url` and `table`, `delta` needs `url`, and `iceberg` needs `table` and
    `catalog`."""
    url: DatabaseUrl = SecretStr("")
    """For `sql`, the database URL. It starts with `postgresql://`, `mysql://`, `mssql://`, `sqlite:///` or
    `duckdb:///`. For `delta`, the table's directory, as a path or a URL such as `s3://lake/dim_customer`."""
    table: str = ""
    """The table's name, as `name` or `schema.name`. For `iceberg`, it is `namespace.name`."""
    replace_nul: str | None = None
    """For `sql`, the text that replaces the NUL character in the table, such as `""`. Postgres cannot store NUL. By
    default it is not replaced."""
    storage: LibraryProperties = {}
    """For `delta`, the storage options of deltalake, such as `{ AWS_REGION = "eu-west-1" }`."""
    catalog: LibraryProperties = {}
    """For `iceberg`, the catalog's `name` and its PyIceberg properties, such as
    `{ name = "lake", type = "rest", uri = "http://localhost:8181" }`."""
    commit_interval: Duration | None = None
    """The minimum time between two commits. The default is `"60s"` for `delta` and `iceberg`, and `"0s"` for `sql`."""
    retention: Duration = "1h"
    """For `delta` and `iceberg`, how long a superseded version of the table stays readable. `apply` then deletes its
    files. It must exceed the duration of your longest query. Delta rounds it up to whole hours."""
    purge_interval: Duration = "1d"
    """For `iceberg`, how long a deleted or overwritten row may stay in a live data file, hidden by a delete file.
    With `"0s"`, each commit rewrites the files that it changes, and there are no delete files."""

    @field_validator("url")
    @classmethod
    def _resolve_table_directory(cls, url: SecretStr, info: ValidationInfo) -> SecretStr:
        return _resolve_location(url, info) if info.data.get("format") == "delta" else url

    @field_validator("catalog")
    @classmethod
    def _resolve_catalog_paths(cls, catalog: LibraryProperties, info: ValidationInfo) -> LibraryProperties:
        resolved = dict(catalog)
        if "uri" in catalog:
            resolved["uri"] = _resolve_database_path(catalog["uri"], info)
            # A REST catalog's `warehouse` is a name, not a path.
            if "warehouse" in catalog and catalog["uri"].get_secret_value().startswith(("sqlite", "postgresql")):
                resolved["warehouse"] = _resolve_location(catalog["warehouse"], info)
        return resolved

    @model_validator(mode="after")
    def _check_format_settings(self) -> Self:
        required_names = _REQUIRED_SETTINGS[self.format]
        effective_names = ("format", "commit_interval", *required_names, *_OPTIONAL_SETTINGS[self.format])
        for name, field in type(self).model_fields.items():
            if name in required_names and not getattr(self, name):
                raise ValueError(f'`{name}` is required with format = "{self.format}". Add it')
            if name not in effective_names and getattr(self, name) != field.default:
                raise ValueError(f'`{name}` has no effect with format = "{self.format}". Remove it, or set `format`')
        if self.format == "iceberg" and not all(self.table.rpartition(".")):
            raise ValueError(f"table = {self.table!r} has no namespace. Write it as 'namespace.name'")
        return self

    @property
    def commit_interval_seconds(self) -> float:
        return parse_duration(self.commit_interval or ("0s" if self.format == "sql" else "60s")) / SECOND

    @property
    def retention_seconds(self) -> float:
        return parse_duration(self.retention) / SECOND

    @property
    def purge_interval_seconds(self) -> float:
        """Zero for `delta`, because deltalake cannot write deletion vectors."""
        return parse_duration(self.purge_interval) / SECOND if self.format == "iceberg" else 0

    @property
    def erasure_delay_seconds(self) -> float:
        """For a lakehouse table, the time within which a running `apply` deletes all files with a superseded row."""
        file_lifetime = max(self.purge_interval_seconds + self.retention_seconds, ORPHAN_AGE_SECONDS)
        return self.commit_interval_seconds + file_lifetime + _MAINTENANCE_DELAY_SECONDS
