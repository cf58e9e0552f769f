"""What must hold when the soak ends."""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from datetime import datetime
from operator import itemgetter

import psycopg

from tests.history.model import Model
from tests.soak.workload import COLUMNS, to_timestamp
from tests.support import read_topic

UNKNOWN = -1


def check_results(project, postgres, workload, allow_repeats):
    """Returns how many rows the table has. `allow_repeats` is for faults after which Kafka can expose an abort."""

    def read_output(output, get_identity=repr):
        messages = project.messages(output)
        return list({get_identity(each): each for each in messages}.values()) if allow_repeats else messages

    owners = check_changes(read_output("changes"))
    check_counts(project, workload, read_output("statistics", itemgetter("id", "shard", "start")))
    with psycopg.connect(postgres.url()) as database:
        columns = "surrogate_key, id, valid_from, valid_to, is_current, city, name, region"
        rows = database.execute(f"SELECT {columns} FROM {project.name} ORDER BY valid_from").fetchall()
        fact_rows = database.execute(f'SELECT "order", number, surrogate_key FROM {project.name}_orders').fetchall()
    assert {row[0]: row[1] for row in rows} == owners, "the table's keys are not the published ones"
    check_table(rows, workload)
    check_keyed_topic(project, workload, owners, allow_repeats)
    check_fact_table(fact_rows, rows, workload)
    return len(rows)


def check_keyed_topic(project, workload, owners, allow_repeats):
    values = [message.value() for message in read_topic(project.kafka, f"{project.name}.keyed.orders")]
    assert len(values) == workload.facts or (allow_repeats and len(values) > workload.facts)
    versions = defaultdict(list)
    for fact in map(json.loads, filter(None, values)):
        assert owners[fact["surrogate_key"]] in (fact["customer"], UNKNOWN)
        if not (allow_repeats and fact["number"] in versions[fact["order"]]):
            versions[fact["order"]].append(fact["number"])
    assert versions == workload.order_versions, "a fact is lost, duplicated or out of order"


def check_fact_table(fact_rows, rows, workload):
    versions = defaultdict(list)
    for key, member, start, end, *_ in rows:
        versions[member].append((start == end, start, key))

    def find_key(fact):
        candidates = sorted(versions[fact["customer"]])
        index = bisect_right(candidates, (False, datetime.fromisoformat(fact["at"])), key=itemgetter(0, 1))
        return candidates[max(index - 1, 0)][2] if candidates else UNKNOWN

    expected = {(order, fact["number"], find_key(fact)) for order, fact in workload.orders.items() if fact}
    differing_facts = expected ^ set(fact_rows)
    assert not differing_facts, f"{len(differing_facts)} facts differ: {sorted(differing_facts)[:4]}"


def check_changes(messages):
    """Returns the member of each published key."""
    last, owners = Counter(), {}
    for message in messages:
        shard, sequence = message["_shard"], message["_seq"]
        assert sequence == last[shard] + 1, f"shard {shard} goes from _seq {last[shard]} to {sequence}"
        last[shard] = sequence
        assert owners.setdefault(message["surrogate_key"], message["id"]) == message["id"], "a key has two members"
    return owners


def check_counts(project, workload, statistics):
    """An event that is processed twice changes no row, so only the counts would show it."""
    counted = sum(record["source_rows"] for record in statistics if record["kind"] == "interval")
    sent = workload.streamed_count + workload.facts + len(workload.region_changes)
    assert counted == sent, f"{counted} counted, {sent} sent"
    assert not project.messages("invalid")


def join_regions(spans, changes_by_city):
    """Split each span of a member where its city's region changes."""
    for start, end, values in spans:
        region = None
        for time, new_region in changes_by_city[values["city"]]:
            if end is not None and time >= end:
                break
            if time > start and new_region != region:
                yield start, time, values | {"region": region}
                start = time
            region = new_region
        yield start, end, values | {"region": region}


def check_table(rows, workload):
    changes_by_city = defaultdict(list)
    for city, time, region in sorted(workload.region_changes):
        changes_by_city[city].append((time, region))
    actual = defaultdict(list)
    for _, member, start, end, is_current, city, name, region in rows:
        assert is_current == (end is None)
        if member != UNKNOWN and start != end:
            actual[member].append((start, end, {"city": city, "name": name, "region": region}))
    expected = {
        member: [
            (to_timestamp(start), end and to_timestamp(end), values)
            for start, end, values in join_regions(spans, changes_by_city)
        ]
        for member, spans in Model(COLUMNS).table(workload.events, workload.snapshots).items()
    }
    differing_members = [
        member for member in expected.keys() | actual.keys() if expected.get(member) != actual.get(member)
    ]
    assert not differing_members, (
        f"{len(differing_members)} members differ. {differing_members[0]}: "
        f"{actual.get(differing_members[0])}, not {expected.get(differing_members[0])}"
    )
