"""The `[retention]` section."""

from scd_stream.config.base import PositiveDuration, Section


class Retention(Section):
    """How long the dimension's Kafka topics keep records, which determines when erased values are gone. A topic gets
    these settings when it is created, and `scd-stream retention` applies them to existing topics."""

    outputs: PositiveDuration = "7d"
    """The retention of the row outputs, `changes`, `statistics` and the keyed facts. `audit` holds no row values, and
    is kept indefinitely."""
    invalid: PositiveDuration = "28d"
    """The retention of `invalid`. Replay its events within this time."""
    state: PositiveDuration = "7d"
    """How long the changelog and the control topic may keep a record that a newer one has replaced. The newest record
    of each key is kept indefinitely."""
