"""Collects the names that users' configs, scripts, dashboards and programs depend on."""

import inspect
import json
import re
from dataclasses import fields

import typer
from confluent_kafka.admin import AdminClient

from scd_stream import errors, simulate, subscribe
from scd_stream.cli import app
from scd_stream.daemon import metrics
from tests.compatibility.scenarios import execute_sql


def list_key_paths(document, prefix=""):
    """The dotted path of every key in a JSON document."""
    if isinstance(document, list):
        return {path for item in document for path in list_key_paths(item, prefix)}
    if not isinstance(document, dict):
        return set()
    children = (list_key_paths(value, f"{prefix}{key}.") for key, value in document.items())
    return {prefix + key for key in document}.union(*children)


def list_config_keys(project):
    schema = json.loads(project.run("schema", "config.schema.json").stdout)
    sections = schema["$defs"] | {"": schema}
    return {f"{name}.{key}" for name, section in sections.items() for key in section.get("properties", ())}


def list_command_options():
    commands = typer.main.get_command(app).commands
    options = {
        f"{name} {option}"
        for name, command in commands.items()
        for parameter in command.params
        for option in (*parameter.opts, *parameter.secondary_opts, parameter.envvar or "")
        if option.startswith(("-", "SCD_"))
    }
    return options | commands.keys()


def list_json_keys(project):
    """`project` has a target table that `apply` has written, and an invalid input."""
    execute_sql(project, "UPDATE dim SET city = 'edited'")
    events = project.write_input([{"id": 1, "city": "json", "at": "2024-06-01T00:00:00Z"}])
    commands = [
        ("verify", "--mend"),
        ("load", events),
        ("replay", events),
        ("snapshot", events, "--as-of", "2024-07-01", "--force"),
        ("check",),
        ("status",),
        ("explain", "1"),
    ]
    return {
        f"{command[0]} {path}"
        for command in commands
        for line in project.run(*command, "--json").stdout.splitlines()
        for path in list_key_paths(json.loads(line))
        if ".rows_in." not in f".{path}"  # Its keys are file names.
    }


def list_metrics():
    rows = (line.split("|")[1:4] for line in metrics.build_reference() if "scd_stream_" in line)
    return {" ".join(re.findall(r"\w+", " ".join(cells))) for cells in rows}


def list_python_api():
    functions = {"subscribe.subscribe": subscribe.subscribe}
    for module, class_name in ((subscribe, "Subscription"), (simulate, "Simulation")):
        members = vars(getattr(module, class_name)).items()
        functions |= {f"{class_name}.{name}": member for name, member in members if not name.startswith("_")}
    signatures = {
        f"{name}({index}: {parameter})"
        for name, function in functions.items()
        if callable(function)
        for index, parameter in enumerate(inspect.signature(function).parameters)
    }
    attributes = {f"{kind.__name__}.{f.name}" for kind in (subscribe.Change, subscribe.Message) for f in fields(kind)}
    exceptions = {
        f"errors.{name} exits {kind.exit_code}" for name, kind in vars(errors).items() if hasattr(kind, "exit_code")
    }
    exported = {f"subscribe.{name}" for name in subscribe.__all__ if hasattr(subscribe, name)}
    return functions.keys() | signatures | attributes | exceptions | exported


def list_kafka_names(kafka, dimension_name):
    admin = AdminClient(kafka.client_settings)
    names = {f"topic {topic}" for topic in admin.list_topics(timeout=30).topics}
    names |= {f"group {group.group_id}" for group in admin.list_consumer_groups().result().valid}
    return {name.replace(dimension_name, "<name>") for name in names if f" {dimension_name}." in name}
