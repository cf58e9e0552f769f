"""`replay` of topics. The job's record holds its offsets, so the workers' source offsets are not affected."""

from collections.abc import Callable, Sequence

from scd_stream.backends.base import Backend
from scd_stream.backends.topic_client import OffsetBound, TopicClient
from scd_stream.config import Config
from scd_stream.engine.joins.messages import reads_table_input
from scd_stream.engine.partitioner import InvalidRatioExceededError, Partitioner
from scd_stream.errors import UsageError
from scd_stream.history.validation import can_reject_events
from scd_stream.jobs import batching
from scd_stream.jobs.job import Job, JobSummary, ProgressCallback, compute_fingerprint, ignore_progress
from scd_stream.model.shard_records import EventBatch
from scd_stream.outputs.messages import MessageDecoder
from scd_stream.serializers.invalid_record import parse_invalid
from scd_stream.sources.decoder import Decoded, EventDecoder, SourceMessage

_BatchDecoder = Callable[[Sequence[SourceMessage], str], list[Decoded]]


@reads_table_input
def replay_topics(
    backend: Backend,
    first: OffsetBound,
    last: OffsetBound,
    *,
    invalid: bool = False,
    join: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> JobSummary:
    """With `invalid`, read the dead-lettered events instead of the source topics."""
    config, schema, topics = backend.config, backend.read_event_schema().get_table_schema(join), backend.topics
    event_topics = config.joins[join].topics if join else config.source.topics
    if join and not (event_topics or invalid):
        raise UsageError(f"joins.{join}.topics: there is no topic to replay. Add one, or give files.")
    assert topics, "the dimension must have topics"
    ranges = topics.resolve_ranges([config.get_output_topic("invalid")] if invalid else event_topics, first, last)
    job = Job.begin(
        backend, "replay", compute_fingerprint(schema.version, first, last, invalid, *filter(None, [join])), join
    )
    job.record.offset_ranges = job.record.offset_ranges or ranges
    decoder = EventDecoder(config, schema, keep_raw=can_reject_events(config), from_log=True)
    decode_all = _build_dead_letter_decoder(config, decoder, join) if invalid else decoder.decode_all
    partitioner = job.route.create_partitioner(EventBatch(job.id, replaying=True), enforce_max_invalid=not invalid)
    ratio_error = None
    try:
        if job.is_running:
            _send_ranges(job, topics, partitioner, decode_all, progress)
    except InvalidRatioExceededError as error:
        ratio_error = error
    return batching.finish_and_report(job, partitioner, ratio_error)


def _send_ranges(
    job: Job, topics: TopicClient, partitioner: Partitioner, decode_all: _BatchDecoder, progress: ProgressCallback
) -> None:
    ranges, input_counts = job.record.offset_ranges, job.record.input_counts

    def count_remaining() -> int:
        return sum(max(end - start, 0) for start, end in ranges.values())

    total_count = count_remaining() + sum(input_counts.values())
    for batches in topics.read_ranges(dict(ranges), batching.MAX_BATCH_ITEMS):
        for origin, messages, next_offset in batches:
            ranges[origin] = next_offset, ranges[origin][1]
            input_counts[origin] = input_counts.get(origin, 0) + len(messages)
            partitioner.route(decode_all(messages, origin))
        progress("replaying", sum(input_counts.values()), 1 - count_remaining() / total_count)
        job.save_if_due()


def _build_dead_letter_decoder(config: Config, decoder: EventDecoder, join: str | None) -> _BatchDecoder:
    output_decoder = MessageDecoder(config)

    def decode_dead_letter(message: SourceMessage) -> Decoded:
        original = parse_invalid(message.value() or b"", output_decoder.decode, join)
        return decoder.decode(*original) if original else None

    return lambda messages, _: list(map(decode_dead_letter, messages))
