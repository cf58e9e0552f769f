"""Finds the members that a `RowFilter` selects: directly by business key, and otherwise by a scan."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from scd_stream.backends.base import Backend
from scd_stream.config import DimensionSchema
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import ScdError
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.explain import Explanation, MemberNotFoundError, explain_member, iter_rows_in_order
from scd_stream.inspection.key_parser import decode_business_key
from scd_stream.inspection.row_filter import RowFilter, RowQuery
from scd_stream.model.member_state import Row


def get_issuing_shard(schema: DimensionSchema, surrogate_key: int) -> int:
    """Return the shard that issues `surrogate_key`. An imported, restored or special row may be in another."""
    return (surrogate_key - schema.keys.start) % schema.shards


@contextmanager
def open_candidates(backend: Backend, row_filter: RowFilter) -> Iterator[tuple[StateReader, Iterable[MemberHistory]]]:
    """Yield a reader of as few shards as possible, and its members that may have a matching row."""
    key, surrogate_key = row_filter.business_key, row_filter.query.surrogate_key
    if key:
        with backend.open_state_reader([key.shard]) as state_reader:
            yield state_reader, state_reader.get_members([key.encoded]).values()
    elif surrogate_key is None:
        with backend.open_state_reader() as state_reader:
            yield state_reader, state_reader.iter_members()
    else:
        schema = backend.get_schemas()[-1]
        first_shard = get_issuing_shard(schema, surrogate_key)
        other_shards = [shard for shard in range(schema.shards) if shard != first_shard]
        for shards in ([first_shard], other_shards):
            with backend.open_state_reader(shards) as state_reader:
                owners = (member for member in state_reader.iter_members() if has_row(member, surrogate_key))
                if (members := list(islice(owners, 1))) or shards is other_shards or not other_shards:
                    yield state_reader, members
                    return


def explain_matches(backend: Backend, query: RowQuery, limit: int | None, max_members: int) -> list[Explanation]:
    """Explain up to `limit` rows of each member around its newest match, or with `query.as_of` only that match.

    Raises ScdError if no member matches.
    """
    name, explanations = backend.config.name, []
    row_filter = RowFilter(backend.config, backend.get_schemas()[-1], query)
    row_limit = 1 if limit and query.as_of is not None else limit
    with open_candidates(backend, row_filter) as (state_reader, members):
        if row_filter.business_key and not members:
            raise MemberNotFoundError(name, row_filter.business_key)
        if row_filter.business_key and row_filter.is_key_only and query.as_of is None:
            return [explain_member(name, state_reader, row_filter.business_key, limit)]  # It may have no row.
        for member in islice((each for each in members if any(iter_matching_rows(each, row_filter))), max_members):
            key = row_filter.business_key or decode_business_key(state_reader.schema, member.business_key)
            skip_count = (count_newer_rows(member, row_filter) or 0) // row_limit * row_limit if row_limit else 0
            explanations.append(
                explain_member(name, state_reader, key, limit, skip_count=skip_count, row_limit=row_limit)
            )
    if not explanations:
        raise ScdError(f"{name} has no row that matches. Check the values, or give fewer conditions.")
    return explanations


def has_row(member: MemberHistory, surrogate_key: int) -> bool:
    return any(row.surrogate_key == surrogate_key for row in iter_member_rows(member))


def iter_member_rows(member: MemberHistory) -> Iterable[Row]:
    """`read_rows` is faster, but reads all pages at once."""
    return member.iter_rows() if member.state.row_header else member.read_rows()


def iter_matching_rows(member: MemberHistory, row_filter: RowFilter) -> Iterator[Row]:
    return filter(row_filter.matches_row, iter_member_rows(member))


def count_newer_rows(member: MemberHistory, row_filter: RowFilter) -> int | None:
    """Return how many rows follow the member's newest matching row, or None if no row matches."""
    count = None
    for row in iter_rows_in_order(member):
        count = 0 if row_filter.matches_row(row) else None if count is None else count + 1
    return count
