"""The stored form of a run of observations: each entry holds only what differs from the next one.

A `LogSegment` has the origin and the values of its last observation. An entry has its observation's time, position and
offset, and a reverse delta that restores the previous origin and values. So an append decodes nothing, and a reader
starts at the end. An entry is the MessagePack array

    kind, time, position, offset, schema_version, flags, value delta, previous origin, [optional fields]

The value delta is None if the observation has no values, a map from column index to previous value, or all previous
values if their count differs. The previous origin is None if it is the same. Format 1 stored whole `Observation`s,
which are read as they are and do not take part in the deltas.
"""

from typing import Any, Final, Protocol

import msgspec
from msgspec.structs import astuple

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.model.observation import Observation, Values
from scd_stream.model.value_deltas import apply_delta, compute_delta

_OPTIONAL_START: Final = Observation.__struct_fields__.index("unchanged_mask")
_pack_values = msgspec.msgpack.Encoder().encode
_unpack_entry = msgspec.msgpack.Decoder().decode
_unpack_observation = build_unpacker(Observation)


class LogSegment(Protocol):
    """A page of a member's log, or its tail."""

    log: list[bytes]
    log_origin: str
    log_values: Values
    log_size: int
    """The size for the page limit. A small delta can open a large row, so each entry also counts as half a row."""


def append_entry(segment: LogSegment, observation: Observation) -> None:
    values, previous_values = observation.values, segment.log_values
    delta: Any = None
    if values:
        segment.log_values = values
        delta = compute_delta(previous_values, values) if len(values) == len(previous_values) else previous_values
    previous_origin = None
    if observation.origin != segment.log_origin:
        previous_origin, segment.log_origin = segment.log_origin, observation.origin
    fields: tuple[Any, ...] = (
        observation.kind,
        observation.time,
        observation.position,
        observation.offset,
        observation.schema_version,
        observation.flags,
        delta,
        previous_origin,
    )
    if (
        observation.unchanged_mask
        or observation.ambiguous
        or observation.clock_shift
        or observation.source_time is not None
        or observation.detail is not None
        or observation.before is not None
        or observation.commit_time is not None
        or observation.log_position is not None
        or observation.fingerprint is not None
    ):
        fields += (astuple(observation)[_OPTIONAL_START:],)
    entry = pack(fields)
    segment.log.append(entry)
    segment.log_size += len(entry) + len(_pack_values(values)) // 2


def clear_entries(segment: LogSegment) -> None:
    segment.log, segment.log_origin, segment.log_values, segment.log_size = [], "", (), 0


def decode_entries(segment: LogSegment, business_key: bytes, start: int = 0) -> list[Observation]:
    """Return the observations of `segment.log[start:]`."""
    observations = []
    origin, next_values = segment.log_origin, segment.log_values
    for entry in reversed(segment.log[start:]):
        fields = _unpack_entry(entry)
        if type(fields[0]) is bytes:  # Format 1 starts with the business key.
            observations.append(_unpack_observation(entry))
            continue
        kind, time, position, offset, schema_version, flags, delta, previous_origin, *optional = fields
        values = () if delta is None else next_values
        if optional:
            all_fields = (business_key, kind, time, values, position, origin, offset, schema_version, *optional[0])
            observations.append(msgspec.convert(all_fields, Observation, strict=False))
        else:
            observations.append(
                Observation(business_key, kind, time, values, position, origin, offset, schema_version, flags=flags)
            )
        if type(delta) is list:
            next_values = tuple(delta)
        elif delta:
            next_values = apply_delta(delta, values)
        if previous_origin is not None:
            origin = previous_origin
    observations.reverse()
    return observations
