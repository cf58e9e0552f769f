"""Converts between Iceberg schemas and the Arrow schemas of data files, which carry Iceberg's field ids."""

from itertools import count

import pyarrow as pa
from pyiceberg.io.pyarrow import pyarrow_to_schema, schema_to_pyarrow
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import TableMetadata

from scd_stream.sinks.lakehouse.data_files import FIELD_ID

_REGULAR_TYPES = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


def to_arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema(field.with_type(_REGULAR_TYPES.get(field.type, field.type)) for field in schema_to_pyarrow(schema))


def assign_field_ids(schema: pa.Schema, last_field_id: int) -> pa.Schema:
    """A retyped column needs a new id, since Iceberg allows few type promotions."""
    field_ids = count(last_field_id + 1)
    return pa.schema(
        field if field.metadata else field.with_metadata({FIELD_ID: str(next(field_ids))}) for field in schema
    )


def build_next_schema(schema: pa.Schema, metadata: TableMetadata) -> Schema:
    """Reuse the id of an equal earlier schema, as a catalog does."""
    fields = pyarrow_to_schema(schema).fields
    identifier_ids = set(metadata.schema().identifier_field_ids) & {field.field_id for field in fields}
    schema_id = max(earlier.schema_id for earlier in metadata.schemas) + 1
    next_schema = Schema(*fields, schema_id=schema_id, identifier_field_ids=sorted(identifier_ids))
    return next((earlier for earlier in metadata.schemas if earlier == next_schema), next_schema)
