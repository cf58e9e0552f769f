"""The config file as pydantic models, and its loader.

The models' docstrings are user documentation: they become docs/config.md, the JSON Schema and the comments that
`init` writes. Their class names are the JSON Schema's `$defs`, so they are public.
"""

from scd_stream.config.columns import Column
from scd_stream.config.dimension_schema import DimensionSchema
from scd_stream.config.loader import load_config, parse_config
from scd_stream.config.model import Config

__all__ = ["Column", "Config", "DimensionSchema", "load_config", "parse_config"]
