"""Collects the settings and warnings that inference produces."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from scd_stream.inference.column_types import InferredField
from scd_stream.inference.questions import Prompt


@dataclass
class ConfigBuilder:
    name: str
    prompt: Prompt
    business_key: list[str] = field(default_factory=list)
    columns: dict[str, InferredField] = field(default_factory=dict)
    sections: defaultdict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    special_members: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_column(self, source_field: InferredField, scd: int, reserved_names: tuple[str, ...] = ()) -> None:
        """Add a column for `source_field`. If its name is invalid or in use, choose another and set `from`."""
        name = re.sub(r'[\x00-\x1f"\\]', "_", source_field.name)
        while name.lower() in map(str.lower, (*reserved_names, *self.columns)):
            name = f"source_{name}"
        if source_field.name in self.business_key:
            self.business_key[self.business_key.index(source_field.name)] = name
            source_field.comment = "business key"
        else:
            source_field.options["scd"] = scd
        if name != source_field.name:
            source_field.options["from"] = source_field.name
        self.columns[name] = source_field
