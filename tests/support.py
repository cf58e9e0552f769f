"""Runs the installed command on a dimension, as a user would, and reads what it publishes."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.forked_command import run_forked_command

COMMAND = [sys.executable, "-m", "scd_stream"]
ORIGIN = datetime(2024, 1, 1, tzinfo=UTC)
DEFAULTS = {
    "business_key": ["id"],
    "shards": 3,
    "columns": {"id": {"type": "int"}, "city": {"type": "string"}},
    "source": {"format": "rows", "time": "at", "delete_when": {"op": "D"}, "truncate_when": {"op": "T"}},
}
# The group detects a killed worker within seconds.
SHORT_TIMEOUTS = {
    "session.timeout.ms": 3000,
    "transaction.timeout.ms": 5000,
    "topic.metadata.refresh.interval.ms": 1000,
}


def make_timestamp(hours):
    return (ORIGIN + timedelta(hours=hours)).isoformat().replace("+00:00", "Z")


def to_hours(text):
    return None if text is None else (datetime.fromisoformat(text) - ORIGIN) / timedelta(hours=1)


def make_row(id, city, hour, **fields):
    return {"id": id, "city": city, "at": make_timestamp(hour), **fields}


def summarize_history(rows, *columns):
    """Rows with a duration, as sorted tuples of id, the columns, and the bounds in hours."""
    columns = ("id", *(columns or ["city"]))
    non_empty_rows = (r for r in rows if r["valid_from"] != r["valid_to"])
    table = [
        (*(r[name] for name in columns), to_hours(r["valid_from"]), to_hours(r["valid_to"])) for r in non_empty_rows
    ]
    return sorted(table, key=lambda line: (line[0], line[-2]))


def rebuild_table(messages):
    """The table that a subscriber makes of row messages, by surrogate key. Checks `_seq` and the keys' owners."""
    table, last_sequences, owners = {}, {}, {}
    for message in sorted(messages, key=lambda m: (m["_shard"], m["_seq"])):
        assert message["_seq"] == last_sequences.get(message["_shard"], 0) + 1, "each _seq must come exactly once"
        last_sequences[message["_shard"]] = message["_seq"]
        key = message["surrogate_key"]
        assert owners.setdefault(key, message["id"]) == message["id"]
        table[key] = {name: value for name, value in message.items() if not name.startswith("_")}
        if message.get("_removed"):
            del table[key]
    return table


def wait_until(condition, timeout=60, description="the condition"):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {description}"
        time.sleep(0.1)
    return result


def format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(k)} = {format_toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return value.isoformat() if isinstance(value, date) else json.dumps(value, ensure_ascii=False)


def create_topic(kafka, name, partitions=1, **settings):
    admin = AdminClient(kafka.client_settings)
    admin.create_topics([NewTopic(name, partitions, config=settings)])[name].result()
    wait_until(lambda: not admin.list_topics(name, timeout=10).topics[name].error)


def _get_watermarks(consumer, topic, partition):
    with suppress(KafkaException):  # A new topic briefly has no leader.
        return consumer.get_watermark_offsets(TopicPartition(topic, partition), timeout=30)


def read_topic(kafka, topic):
    """Every committed message that the topic holds now."""
    settings = {"group.id": "tests", "isolation.level": "read_committed", "enable.partition.eof": True}
    consumer = Consumer(kafka.client_settings | settings | {"enable.auto.commit": False, "fetch.wait.max.ms": 20})
    try:
        partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
        end_offsets = {
            n: wait_until(partial(_get_watermarks, consumer, topic, n), description="a leader") for n in partitions
        }
        end_offsets = {partition: high for partition, (low, high) in end_offsets.items() if high > low}
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in end_offsets])
        messages, deadline = [], time.monotonic() + 120
        while end_offsets:
            assert time.monotonic() < deadline, f"a transaction on {topic} stays open"
            for message in consumer.consume(10_000, 0.05):
                if not message.error():
                    messages.append(message)
                elif message.error().code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(message.error())
                elif message.offset() >= end_offsets.get(message.partition(), 0):
                    end_offsets.pop(message.partition(), None)
        return messages
    finally:
        consumer.close()


class Project:
    """A config file in its own directory. With `kafka`, it has a source topic of two partitions unless it names one."""

    def __init__(self, parent, kafka=None, **settings):
        self.name = settings.get("name", f"dim{uuid.uuid4().hex[:8]}")
        self.directory = parent / self.name
        self.directory.mkdir()
        self.path = self.directory / "dim.toml"
        self.kafka, self.processes = kafka, []
        self.settings = DEFAULTS | {"name": self.name}
        self.source_topic = f"{self.name}-source"
        if kafka:
            self.settings["kafka"] = kafka.client_settings | SHORT_TIMEOUTS
            if "topics" not in settings.get("source", {}):
                create_topic(kafka, self.source_topic, 2)
        self.configure(**settings)

    def configure(self, **settings):
        """Replaces whole top-level settings."""
        self.settings |= settings
        if self.kafka:
            self.settings["source"] = {"topics": [self.source_topic]} | self.settings["source"]
        self.path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in self.settings.items()))

    def run(self, subcommand, *arguments, code=0, env=None, input=None):
        line = [subcommand, *map(str, (self.path, *arguments))]
        if env is None and input is None:
            result = run_forked_command(line, self.directory, timeout=180)
        else:
            options = {"cwd": self.directory, "env": os.environ | (env or {}), "input": input}
            result = subprocess.run([*COMMAND, *line], capture_output=True, text=True, timeout=180, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == code, result.stderr
        return result

    def start(self, subcommand, *arguments, state=None, env=None, command=COMMAND):
        """Start a command in the background, with its output in the file `.log`. `state` overrides `state.dir`."""
        log = self.directory / f"{subcommand}-{len(self.processes)}.log"
        environment = os.environ | (env or {}) | ({"SCD_STREAM_STATE__DIR": state} if state else {})
        with log.open("w") as file:
            line = [*command, subcommand, self.path, *map(str, arguments)]
            process = subprocess.Popen(line, stdout=file, stderr=file, cwd=self.directory, env=environment)
        process.log = log
        self.processes.append(process)
        return process

    def kill_all(self):
        for process in self.processes:
            process.kill()
            process.wait()
            print(f"--- {process.log.name}\n{process.log.read_text()[-3000:]}")  # Shown when a test fails.

    def write_input(self, records, name=None):
        path = self.directory / (name or f"input-{uuid.uuid4().hex[:6]}.jsonl")
        path.write_text(records if isinstance(records, str) else "".join(json.dumps(r) + "\n" for r in records))
        return path

    def load(self, *records, code=0):
        return self.run("load", self.write_input(records), code=code)

    def snapshot(self, hour, records, *flags, code=0):
        return self.run("snapshot", self.write_input(records), "--as-of", make_timestamp(hour), *flags, code=code)

    def export(self):
        return [json.loads(line) for line in self.run("export").stdout.splitlines()]

    def messages(self, output):
        if self.kafka:
            return [json.loads(message.value()) for message in read_topic(self.kafka, f"{self.name}.{output}")]
        path = self.directory / "out" / f"{output}.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def export_checked_rows(self):
        """Return the exported rows, after asserting that `changes` rebuilds them."""
        rows = self.export()
        assert rebuild_table(self.messages("changes")) == {r["surrogate_key"]: r for r in rows}
        return rows

    def produce(self, records, topic=None, key="id", **options):
        """Send bytes unchanged, and dicts as JSON keyed by the field `key`."""
        producer = Producer(self.kafka.client_settings | {"message.max.bytes": 8 << 20})
        for record in records:
            if isinstance(record, dict):
                value, name = json.dumps(record), json.dumps({key: record.get(key)})
                producer.produce(topic or self.source_topic, value, name, **options)
            else:
                producer.produce(topic or self.source_topic, record, **options)
            producer.poll(0)
        assert producer.flush(60) == 0
