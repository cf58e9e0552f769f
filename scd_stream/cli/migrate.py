from scd_stream.cli.options import ConfigPath, DryRunFlag


def migrate_config(config_path: ConfigPath, dry_run: DryRunFlag = False) -> None:
    """Show the config's changes and record them as a new version.

    Running workers switch to the new version immediately. Then restart them with the new file, one at a time.

    Example: scd-stream migrate customer.toml --dry-run
    """
    from scd_stream.config import load_config
    from scd_stream.jobs.migrate import migrate_schema
    from scd_stream.jobs.session import get_pending_changes, open_dimension

    with open_dimension(load_config(config_path), write=not dry_run, migrating=True) as backend:
        proposed, schema_changes = get_pending_changes(backend)
        if not schema_changes:
            print(f"Nothing to migrate: the config is the recorded number {proposed.version - 1}.")
            return
        print(*schema_changes, sep="\n", flush=True)
        if dry_run:
            print("This was a dry run. Nothing was changed.")
        else:
            migrate_schema(backend)
            print(f"Recorded as config number {proposed.version}.")
