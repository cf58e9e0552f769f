"""The stored record of a snapshot or a truncate."""

from msgspec import Struct

from scd_stream.model.observation import ABSENT, SNAPSHOT_SKIPPED, TRUNCATE, LogPosition, Observation


class TableEvent(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """A snapshot or a truncate. Only append fields, with defaults."""

    kind: int
    time: int
    schema_version: int
    origin: str
    position: LogPosition = None
    unchanged_mask: int = 0
    """A bit for each column that the snapshot has no field for."""
    deletes_withheld: bool = False
    """Whether the snapshot exceeded `snapshot.max_deleted`. It then implies nothing for absent members."""

    def build_observation(self, business_key: bytes, kind: int) -> Observation:
        return Observation(business_key, kind, self.time, (), self.position, self.origin, 0, self.schema_version)

    def build_absence(self, business_key: bytes) -> Observation:
        return self.build_observation(
            business_key, TRUNCATE if self.kind == TRUNCATE else SNAPSHOT_SKIPPED if self.deletes_withheld else ABSENT
        )
