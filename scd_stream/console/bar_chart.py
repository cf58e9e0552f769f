"""The geometry of the throughput and lag charts. Positions and sizes are fractions of the chart's area."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

from scd_stream.console.activity import TimeRange, get_epoch_minute

_MIN_BAR_COUNT = 10
_BAR_MARGIN = 0.12
MinuteSeries = Mapping[str, Mapping[int, int]]
"""For each series name, the value in each minute since the epoch."""


class BarSegment(NamedTuple):
    series_name: str
    time_label: str
    value: int
    x: float
    y: float
    width: float
    height: float


class BarChart(NamedTuple):
    segments: list[BarSegment]
    time_labels: list[str]
    axis_max: int
    totals: dict[str, int]


def build_throughput_chart(inputs: MinuteSeries, time_range: TimeRange) -> BarChart:
    return _build_stacked_chart(inputs, _get_bar_starts(inputs, time_range), sum)


def build_lag_charts(lags: MinuteSeries, time_range: TimeRange) -> dict[str, BarChart]:
    """Return one chart for each unit, on a shared time axis."""
    bar_starts = _get_bar_starts(lags, time_range)
    return {unit: _build_stacked_chart({unit: by_minute}, bar_starts, max) for unit, by_minute in lags.items()}


def _get_bar_starts(series: MinuteSeries, time_range: TimeRange) -> range:
    """Return each bar's first minute. Bars before the first value are omitted, which widens those of a short series."""
    step = time_range.minutes_per_bar
    stop = (get_epoch_minute(datetime.now(UTC)) // step + 1) * step
    bar_starts = range(stop - time_range.bar_count * step, stop, step)
    first_minute = min(chain(*series.values()), default=0)
    return bar_starts[-max(sum(start + step > first_minute for start in bar_starts), _MIN_BAR_COUNT) :]


def _build_stacked_chart(
    series: MinuteSeries, bar_starts: range, aggregate: Callable[[Iterable[int]], int]
) -> BarChart:
    values = {
        name: [aggregate(by_minute.get(start + offset, 0) for offset in range(bar_starts.step)) for start in bar_starts]
        for name, by_minute in series.items()
    }
    labels = [f"{datetime.fromtimestamp(minute * 60, UTC):%b %d %H:%M}" for minute in bar_starts]
    axis_max = _round_axis_max(max(map(sum, zip(*values.values(), strict=True))))
    segments, width = [], (1 - 2 * _BAR_MARGIN) / len(labels)
    for index, label in enumerate(labels):
        x, stack_total = (index + _BAR_MARGIN) / len(labels), 0
        for name, bar_values in values.items():
            if value := bar_values[index]:
                stack_total += value
                segments.append(BarSegment(name, label, value, x, 1 - stack_total / axis_max, width, value / axis_max))
    return BarChart(segments, labels, axis_max, {name: sum(bar_values) for name, bar_values in values.items()})


def _round_axis_max(max_value: int) -> int:
    """Round up to an even number with one significant digit, so that the middle tick is an integer."""
    magnitude: int = 10 ** (len(str(max_value)) - 1)
    return next(digit * magnitude for digit in (1, 2, 4, 6, 8, 10) if digit * magnitude >= max(max_value, 2))
