"""Size limits for one input. An input that exceeds one is invalid."""

from typing import Final

MAX_MESSAGE_BYTES: Final = 1 << 20
MAX_KEY_BYTES: Final = 1024
"""For all columns of a business key together."""
MAX_JSON_DEPTH: Final = 100
"""The nesting depth of a `json` value."""
MAX_DECIMAL_DIGITS: Final = 1000
"""On each side of the decimal point. Postgres allows no larger declared precision."""
TRUNCATED_PAYLOAD_BYTES: Final = 4096
"""The prefix of an oversized message that is written to `invalid`."""
