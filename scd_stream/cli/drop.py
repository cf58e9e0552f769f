from scd_stream.cli.options import ConfigPath, DryRunFlag, YesFlag


def drop_dimension(config_path: ConfigPath, yes: YesFlag = False, dry_run: DryRunFlag = False) -> None:
    """Remove the dimension's topics, consumer groups and files.

    Source topics and the target table are kept. If it is interrupted, run it again.

    Example: scd-stream drop customer.toml --dry-run
    """
    from scd_stream.backends.factory import open_drop_plan
    from scd_stream.cli.display import require_confirmation
    from scd_stream.config import load_config

    config = load_config(config_path)
    with open_drop_plan(config) as plan:
        for action, descriptions in (("remove", plan.removed), ("keep", plan.kept)):
            for description in descriptions:
                print(action, description, flush=True)
        if not plan.removed:
            print(f"Nothing to drop: the dimension {config.name} does not exist.")
        elif dry_run:
            print("This was a dry run. Nothing was changed.")
        else:
            require_confirmation(f"Drop {config.name}? Only a backup can bring it back.", yes)
            plan.execute()
            print(f"Dropped {config.name}.")
