"""Conversions of timestamps in microseconds since 1970, UTC."""

from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def to_micros(time: datetime) -> int:
    return (time - EPOCH) // MICROSECOND


def to_datetime(time: int) -> datetime:
    return EPOCH + MICROSECOND * time


def format_timestamp(time: int) -> str:
    return to_datetime(time).isoformat().replace("+00:00", "Z")
