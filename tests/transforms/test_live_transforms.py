"""The stream and a query must agree on every transform, or a snapshot would report drift."""

import hmac
from uuid import uuid4

import psycopg

from testbed import Debezium
from tests.support import create_topic, read_topic, rebuild_table, wait_until


def test_scheduled_snapshot_of_transformed_stream_finds_no_drift(tmp_path, kafka, postgres, make_project):
    table = f"customers_{uuid4().hex[:8]}"
    create_topic(kafka, topic := f"{table}.public.{table}")
    columns = {
        "id": {"type": "int"},
        "label": {"expr": "concat_ws(' ', left(notes, 3), round(price / 3, 2))"},
        "city": {"from": "address.city"},
        "email": {"mask": "hash"},
    }
    project = make_project(
        kafka,
        shards=2,
        columns=columns,
        fields={"price": {"type": "decimal"}, "is_test": {"type": "bool"}, "deleted_at": {"type": "timestamp"}},
        source={"format": "debezium", "topics": [topic], "hash_key": "key"}
        | {"filter": "not is_test", "delete_when": "deleted_at is not null"},
        snapshot={"url": postgres.url(), "query": f"select * from {table}", "every": "2s", "margin": "0s"},
    )

    def get_current_rows():
        rows = rebuild_table(project.messages("changes")).values()
        return {row["id"]: (row["label"], row["city"], row["email"]) for row in rows if row["is_current"]}

    def list_snapshot_reports():
        return [report for report in project.messages("statistics") if report["drifted"] is not None]

    with psycopg.connect(postgres.url(), autocommit=True) as database:
        database.execute(
            f"""create table {table} (id int primary key, notes text, price numeric(9, 2), address jsonb, email text,
                is_test boolean, deleted_at timestamptz);
            alter table {table} alter notes set storage external;
            insert into {table} select n, repeat('x', 3000), 10, '{{"city": "Oslo"}}', n || '@example.com', n = 2, null
                from generate_series(1, 6) n"""
        )
        with Debezium(tmp_path, kafka, postgres, [table], table, schemas=True):
            database.execute(
                f"""update {table} set address = null where id = 1;
                update {table} set is_test = not is_test, notes = 'new' where id in (2, 3);
                update {table} set deleted_at = now() where id = 4;
                delete from {table} where id = 5;
                update {table} set notes = null, price = 0.05 where id = 6"""
            )
            wait_until(lambda: len(read_topic(kafka, topic)) == 13, description="the change events")
    worker = project.start("run")
    wait_until(lambda: "took over" in worker.log.read_text(), description="the worker")
    reports = wait_until(list_snapshot_reports, description="a snapshot")
    assert {(report["drifted"], *report["invalid"]) for report in reports} == {(0,)}
    assert reports[0]["outcomes"] == {"unchanged": 3, "ignored": 2}
    hashes = {id: hmac.new(b"key", f"{id}@example.com".encode(), "sha256").hexdigest() for id in (1, 2, 6)}
    assert get_current_rows() == {
        1: ("xxx 3.33", None, hashes[1]),
        2: ("new 3.33", "Oslo", hashes[2]),
        6: ("0.02", "Oslo", hashes[6]),
    }
    for name in ("shards", "state", "control"):
        assert not any(b"@example.com" in (m.value() or b"") for m in read_topic(kafka, f"{project.name}.{name}"))
