"""`migrate`: records the next schema version and sends it to every shard, in one commit."""

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.job import Job, create_job_record
from scd_stream.jobs.session import register_schema_changes
from scd_stream.schema.diff import SchemaChange


def migrate_schema(backend: Backend) -> list[SchemaChange]:
    def register_version(transaction: JobTransaction) -> tuple[str, list[SchemaChange]]:
        record = create_job_record(backend, "migrate")
        record.schema_version += 1
        if schema_changes := register_schema_changes(backend, transaction, migrating=True, job_id=record.id):
            Job(backend, transaction, record).buffer_finish("done")
        return record.id, schema_changes

    job_id, schema_changes = run_fenced_transaction(backend, register_version)
    # If no worker is running, the first one to start reports the job.
    if schema_changes and backend.has_workers() and (job := Job.take_over(backend, job_id)):
        job.publish_report()
    return schema_changes
