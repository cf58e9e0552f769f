from scd_stream.cli.options import ConfigPath, DryRunFlag, YesFlag
from scd_stream.errors import ScdError, UsageError


def set_retention(config_path: ConfigPath, yes: YesFlag = False, dry_run: DryRunFlag = False) -> None:
    """Apply [retention] to the dimension's existing topics.

    It shows each change and how many records Kafka would delete, and then asks.

    Example: scd-stream retention customer.toml --dry-run
    """
    from scd_stream.cli.display import print_status, require_confirmation
    from scd_stream.config import load_config
    from scd_stream.jobs.session import open_dimension

    config = load_config(config_path)
    if config.kafka is None:
        raise UsageError("`retention` needs a [kafka] table. In embedded mode, `erase` edits the output files at once.")
    with open_dimension(config) as backend:
        assert backend.topics
        retentions = [each for each in backend.topics.describe_retention() if each.changes]
        for retention in retentions:
            changes = ", ".join(f"{name} {old} -> {new}" for name, (old, new) in retention.changes.items())
            deletion = f" Kafka would DELETE up to {retention.expiring_count:,} older records."
            print(f"{retention.topic}: {changes}.{deletion if retention.expiring_count else ''}", flush=True)
        if not retentions:
            print("Every topic has the settings of [retention].")
        elif dry_run:
            print_status("This was a dry run. Nothing was changed.")
        else:
            require_confirmation("Change these topics?", yes)
            refusals = [refusal for each in retentions for refusal in backend.topics.apply_retention(each)]
            if refusals:
                raise ScdError("\n".join([*refusals, "Any other setting was changed."]))
            print_status(f"Changed {len(retentions)} topics.")
