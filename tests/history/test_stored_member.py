"""The compact forms of a member's log and rows decode to what was stored."""

from copy import deepcopy
from random import Random

import pytest
from msgspec.structs import replace

from scd_stream.common.serde import pack
from scd_stream.model.log_entries import append_entry, decode_entries
from scd_stream.model.member_codec import pack_member_state, unpack_collapsed_state, unpack_member_state
from scd_stream.model.member_state import FoldState, MemberState, Row
from scd_stream.model.observation import DELETE, UPSERT, Observation

KEY = b"key"
NEVER_STORED = {"business_key", "raw", "legacy", "is_uncounted"}
SAMPLES = {"values": ("A", 1), "origin": "topic/0", "ambiguous": b"\1", "unchanged_mask": 1 << 70}


def generate_values(random, column_count):
    return tuple(random.choice(["A", "A", "A", "B", None, 2, 0.5]) for _ in range(column_count))


@pytest.mark.parametrize("name", sorted(set(Observation.__struct_fields__) - NEVER_STORED))
def test_log_entry_with_any_field_set_decodes_to_same_observation(name):
    default = Observation(KEY, UPSERT, 10)
    observation = replace(default, **{name: SAMPLES.get(name, 0 if getattr(default, name) is None else 7)})
    member_state = MemberState(0, 1, FoldState())
    append_entry(member_state, observation)
    assert decode_entries(member_state, KEY) == [observation]


@pytest.mark.parametrize("column_count", [1, 2, 3, 70])
def test_member_record_with_random_rows_and_mixed_formats_decodes_to_same_history(column_count):
    for seed in range(30):
        random, member_state, observations = Random(seed), MemberState(0, 1, FoldState()), []
        for time in range(10):
            values = generate_values(random, random.choice([0, column_count, column_count, column_count + 1]))
            observations.append(Observation(KEY, UPSERT if values else DELETE, time, values, time, random.choice("ab")))
            if time < seed % 4:
                member_state.log.append(pack(observations[-1]))  # As format 1 did.
            else:
                append_entry(member_state, observations[-1])
            row_values = values if len(values) == column_count else generate_values(random, column_count)
            rows = [*member_state.older_rows, *member_state.fold_state.rows, Row(time, time, None, row_values)]
            member_state.older_rows, member_state.fold_state.rows = rows[:-2], rows[-2:]
            expected = deepcopy(member_state)

            member_state = unpack_member_state(pack_member_state(member_state))
            assert (member_state.older_rows, member_state.fold_state) == (expected.older_rows, expected.fold_state)
            start = random.randint(0, time)
            assert decode_entries(member_state, KEY, start) == observations[start:]


def test_collapsed_state_with_appended_rows_expands_to_all_rows():
    rows = [Row(time, time, time + 1, ("shared value", f"city {time % 3}")) for time in range(6)]
    record = pack_member_state(MemberState(0, 1, FoldState(deepcopy(rows[1:3])), older_rows=deepcopy(rows[:1])))
    for row in rows[3:]:
        member_state = unpack_collapsed_state(record)
        assert (len(member_state.fold_state.rows), member_state.older_rows) == (1, [])
        member_state.fold_state.rows.append(row)
        record = pack_member_state(member_state)
    member_state = unpack_member_state(record)
    assert (member_state.older_rows, member_state.fold_state.rows) == (rows[:-2], rows[-2:])


def test_member_record_with_many_versions_holds_shared_value_and_origin_once():
    member_state = MemberState(0, 1, FoldState())
    for time in range(5):
        values = ("shared value", f"city {time}")
        append_entry(member_state, Observation(KEY, UPSERT, time, values, None, "topic/0"))
        (member_state.older_rows if time < 3 else member_state.fold_state.rows).append(Row(time, time, None, values))
    stored = pack_member_state(member_state)
    assert (stored.count(b"shared value"), stored.count(b"topic/0"), stored.count(KEY)) == (1, 1, 0)
