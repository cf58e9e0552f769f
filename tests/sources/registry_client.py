"""Registers and inspects schemas in a real registry, for the tests."""

import json

from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient


class RegistryClient:
    """`settings` is the config's `[registry]` table."""

    def __init__(self, url):
        self.settings = {"url": url}
        self.client = SchemaRegistryClient(self.settings)

    def add(self, schema, subject="source-value", references=(), schema_type="AVRO"):
        """Returns the schema's id."""
        text = json.dumps(schema) if schema_type == "AVRO" else schema
        schema = Schema(text, schema_type, [SchemaReference(**reference) for reference in references])
        return self.client.register_schema(subject, schema)

    def list_subjects(self, *prefixes):
        return {subject for subject in self.client.get_subjects() if subject.startswith(prefixes)}
