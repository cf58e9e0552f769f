"""`resolve`: adds surrogate keys to the facts in a file."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from scd_stream.backends.base import Backend
from scd_stream.common.clock import get_current_micros
from scd_stream.common.spill_file import SpillFile
from scd_stream.config.base import suggest_name
from scd_stream.engine.partitioner import InvalidRatioExceededError, Partitioner, build_fact_batch_template
from scd_stream.engine.state_reader import SurrogateKeyResolver
from scd_stream.errors import UsageError
from scd_stream.jobs import batching
from scd_stream.jobs.job import Job, JobSummary, ProgressCallback, ignore_progress
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.sources.fact_files import read_facts
from scd_stream.sources.facts import add_surrogate_key
from scd_stream.sources.readers import RecordStream


def resolve_facts(
    backend: Backend, name: str, path: Path, output: IO[bytes], progress: ProgressCallback = ignore_progress
) -> JobSummary:
    """Let the shards infer unknown members, then look up each fact in the state and write it, in input order."""
    config = backend.config
    if name not in config.facts:
        advice = suggest_name(name, list(config.facts)) if config.facts else f"Add [facts.{name}] to the config."
        raise UsageError(f"There are no facts named {name!r}. {advice}")
    with (
        read_facts(config, backend.get_schemas()[-1], name, path, get_current_micros()) as facts,
        tempfile.TemporaryFile() as file,
    ):
        spill_file = SpillFile(file, tuple[bytes, int, bytes])

        def spill_facts() -> Iterator[Observation | InvalidInput]:
            for fact in facts:
                if isinstance(fact, Observation):
                    spill_file.add((fact.business_key, fact.time, fact.raw or b""))
                    fact.raw = None
                yield fact

        summary = infer_members(
            backend, name, RecordStream(facts.name, spill_facts(), facts.get_read_fraction), progress
        )
        if summary.stop_reason:
            return summary
        with backend.open_state_reader() as state_reader:
            resolver = SurrogateKeyResolver(state_reader)
            column, unknown_key = config.get_fact_column(name), config.facts[name].unknown
            for batch in spill_file.iter_batches():
                business_keys, times, raw_facts = zip(*batch, strict=True)
                resolved = zip(raw_facts, resolver.resolve_keys(business_keys, times), strict=True)
                lines = [add_surrogate_key(raw, column, unknown_key if key is None else key) for raw, key in resolved]
                output.write(b"\n".join(lines) + b"\n")
        return summary


def infer_members(
    backend: Backend,
    name: str,
    facts: RecordStream[Observation | InvalidInput],
    progress: ProgressCallback = ignore_progress,
) -> JobSummary:
    """Send `facts` to the shards, which count them and give each unknown member a row."""
    backend.wait_for_source_end()
    job = Job.begin(backend, "resolve")
    partitioner = Partitioner(
        backend.config, build_fact_batch_template(backend.config, name, job.id), job.transaction.send
    )
    try:
        batching.send_input(job, partitioner, facts, progress)
    except InvalidRatioExceededError as ratio_error:
        return batching.finish_and_report(job, partitioner, ratio_error)
    return batching.finish_and_report(job, partitioner, None)
