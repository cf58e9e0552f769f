from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath
from scd_stream.errors import UsageError


def print_schemas(
    config_path: ConfigPath,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="OUTPUT.schema.json, OUTPUT.avsc, config.schema.json or DIALECT.sql. Default: all.",
            show_default=False,
        ),
    ] = None,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="Write one file per schema to this directory.")
    ] = None,
) -> None:
    """Print the schemas of the outputs, the config and the table.

    Example: scd-stream schema customer.toml postgres.sql
    """
    from scd_stream.config import load_config
    from scd_stream.config.base import suggest_name
    from scd_stream.outputs.schemas import build_schema_files
    from scd_stream.schema.versions import build_schema
    from scd_stream.sinks.sql.ddl import build_ddl
    from scd_stream.sql.dialects import DIALECTS

    config = load_config(config_path)
    schema = build_schema(config)
    files = build_schema_files(config, schema)
    files |= {f"{dialect}.sql": build_ddl(config, schema, dialect) + "\n" for dialect in DIALECTS}
    for name in names or ():
        if name not in files:
            raise UsageError(f"There is no schema {name!r}. {suggest_name(name, list(files))}")
    selected_files = {name: files[name] for name in names or files}
    if directory:
        _write_files(directory, selected_files)
        return
    for name, text in selected_files.items():
        print(text if len(selected_files) == 1 else f"==> {name} <==\n{text}\n", end="")


def _write_files(directory: Path, files: dict[str, str]) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--dir: cannot write {error.filename}: {error.strerror}. Choose another directory.") from None
