"""Options that several measurements share."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable

from benchmarks import table
from benchmarks.generator import Workload


def add_count(parser: ArgumentParser, name: str, default: int | None, help_text: str = "") -> None:
    def parse_count(text: str) -> int:
        if (number := int(text.replace(",", ""))) < 1:
            raise ArgumentTypeError("must be at least 1")
        return number

    default_text = f"default: {default:,}" if default else ""
    parser.add_argument(
        name, type=parse_count, default=default, help="; ".join(filter(None, (help_text, default_text)))
    )


def add_selection(parser: ArgumentParser, name: str, known: Iterable[str], default: Iterable[str] = ()) -> None:
    choices = list(known)

    def parse_selection(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise ArgumentTypeError(f"{min(unknown)} is not one of {', '.join(choices)}")
        return [each for each in choices if each in text.split(",")]

    help_text = f"some of {','.join(choices)}; default: {','.join(default) or 'all'}"
    parser.add_argument(name, type=parse_selection, default=list(default) or choices, help=help_text)


def add_workload(parser: ArgumentParser, events: int, members: str = "a quarter of the events") -> None:
    add_count(parser, "--events", events)
    add_count(parser, "--members", None, f"default: {members}")
    add_count(parser, "--columns", len(table.CUSTOMER))
    add = parser.add_argument
    add("--late", type=float, default=0, help="share of the updates that arrive late, up to 0.5")
    add("--deletes", type=float, default=0, help="share of the updates that are deletes instead")
    add("--zipf", type=float, default=0, help="key skew, such as 0.5; type 1 makes a hot key's output quadratic")
    add("--seed", type=int, default=1)


def add_prepare(parser: ArgumentParser) -> None:
    parser.add_argument("--prepare", action="store_true", help="only generate the input, which .cache/inputs keeps")


def build_columns(options: Namespace) -> tuple[table.Column, ...]:
    if options.columns < len(table.CUSTOMER):
        raise ArgumentTypeError(f"--columns must be at least {len(table.CUSTOMER)}")
    return table.build_columns(options.columns)


def build_workload(options: Namespace, members: int = 0) -> Workload:
    """Build and print the workload. `members` overrides the default of a quarter of the events."""
    columns, members = build_columns(options), options.members or members or max(options.events // 4, 1)
    if members > options.events:
        raise ArgumentTypeError("each member needs an event, so --members cannot exceed --events")
    if not 0 <= options.late <= 0.5:
        raise ArgumentTypeError("--late must be between 0 and 0.5")
    print(f"{options.events:,} events, {members:,} members, {options.columns} columns, {os.cpu_count()} cores")
    return Workload(columns, options.events, members, options.seed, options.late, options.zipf, options.deletes)
