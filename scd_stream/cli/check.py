from pathlib import Path
from typing import Annotated

import typer

from scd_stream.cli.options import ConfigPath, JsonFlag


def check_config(
    config_path: ConfigPath,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Events to validate. Default: the input topics.")
    ] = None,
    sample: Annotated[
        int, typer.Option(min=1, help="The number of events or rows to validate from each input.")
    ] = 1000,
    join: Annotated[str | None, typer.Option(metavar="NAME", help="The joined table that the files are of.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Validate the config against its connections and sample events.

    Checks the recorded config, Kafka and its topic settings, the schema registry, the snapshot query and the
    target table, and shows why any sampled event would be invalid. Changes nothing. Exits 1 if a check
    fails, and 0 on warnings.

    Example: scd-stream check customer.toml events.jsonl
    """
    import msgspec

    from scd_stream.cli.display import escape_control_characters
    from scd_stream.config import load_config
    from scd_stream.inspection.check import run_checks

    findings = []
    for finding in run_checks(load_config(config_path), files or [], sample, join):
        findings.append(finding)
        if not as_json:
            message = finding.message.replace("\n", "\n" + " " * 11)
            print(escape_control_characters(f"{finding.result:<9}{finding.subject}: {message}"), flush=True)
    if as_json:
        print(msgspec.json.encode(findings).decode())
    raise typer.Exit(int(any(finding.result == "failed" for finding in findings)))
