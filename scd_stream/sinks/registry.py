"""Opens the sink of a config. A sink's package and libraries are imported only when it is opened."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from scd_stream.config import Config
from scd_stream.config.target import Target
from scd_stream.errors import UsageError
from scd_stream.sinks.base import Sink, SinkMode
from scd_stream.sinks.fact_base import FactSink, FactTable

SinkFactory = Callable[[Target, SinkMode], AbstractContextManager[Sink]]


def _load_sql_factory() -> SinkFactory:
    from scd_stream.sinks.sql.sink import open_sql_sink

    return open_sql_sink


def _load_delta_factory() -> SinkFactory:
    from scd_stream.sinks.lakehouse.delta import open_delta_sink

    return open_delta_sink


def _load_iceberg_factory() -> SinkFactory:
    from scd_stream.sinks.lakehouse.iceberg import open_iceberg_sink

    return open_iceberg_sink


_FACTORY_LOADERS: dict[str, Callable[[], SinkFactory]] = {
    "sql": _load_sql_factory,
    "delta": _load_delta_factory,
    "iceberg": _load_iceberg_factory,
}


def require_target(config: Config) -> Target:
    if not config.target:
        raise UsageError("target: the config has no target table. Add [target] with `url` and `table`.")
    return config.target


def open_sink(config: Config, mode: SinkMode) -> AbstractContextManager[Sink]:
    """Open the sink of `config.target`. Raises UsageError if there is no target, or its extra is not installed."""
    target = require_target(config)
    if mode != "check" and any(fact.table for fact in config.facts.values()):
        from scd_stream.sinks.sql.rekeying_sink import open_rekeying_sink

        return open_rekeying_sink(config, target, mode)
    try:
        open_target = _FACTORY_LOADERS[target.format]()
    except ModuleNotFoundError as error:
        raise UsageError(
            f'target: format = "{target.format}" needs {error.name}. Install scd-stream[{target.format}].'
        ) from None
    return open_target(target, mode)


def open_fact_sink(table: FactTable) -> AbstractContextManager[FactSink]:
    from scd_stream.sinks.sql.fact_sink import open_sql_fact_sink

    return open_sql_fact_sink(table, [require_target(reference.config) for reference in table.references])
