from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath, SurrogateKeyOption, ValidAtOption, WhereOption, parse_row_query


class FormatOption(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"
    parquet = "parquet"


def export_rows(
    config_path: ConfigPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The output file. Default: standard output.")
    ] = None,
    format: Annotated[FormatOption | None, typer.Option(help="Default: the file's extension, or jsonl.")] = None,
    where: WhereOption = None,
    surrogate_key: SurrogateKeyOption = None,
    as_of: ValidAtOption = None,
) -> None:
    """Write the rows of the dimension to a file: all, or those that match every option.

    Examples: scd-stream export customer.toml -o customer.parquet; scd-stream export customer.toml --as-of 2024-03-01
    """
    from scd_stream.config import load_config
    from scd_stream.inspection.member_search import iter_matching_rows, open_candidates
    from scd_stream.inspection.row_filter import RowFilter, RowQuery
    from scd_stream.jobs.session import finish_pending_work, open_dimension
    from scd_stream.outputs.export import write_rows

    config = load_config(config_path)
    query = parse_row_query(config, None, where, surrogate_key, as_of)
    finish_pending_work(config)  # No worker recovers an embedded dimension's jobs or updates its special members.
    with open_dimension(config) as backend:
        row_filter = RowFilter(config, backend.get_schemas()[-1], query)
        with open_candidates(backend, row_filter) as (state_reader, members):
            matching_rows = (row for member in members for row in iter_matching_rows(member, row_filter))
            rows = state_reader.iter_rows() if query == RowQuery([]) else matching_rows
            write_rows(state_reader.schema, rows, output, format.value if format else None, config.files)
