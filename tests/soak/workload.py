"""Seeded input for the soak, and a record of all of it that the dimension must reflect."""

import json
import random
import threading
import time
from datetime import timedelta

from confluent_kafka import Producer

from tests.history.model import Event, Snapshot
from tests.support import ORIGIN

COLUMNS = {"city": {"scd": 2}, "name": {"scd": 1}}
_EVENTS_PER_MEMBER = 25
_EVENTS_PER_FACT = 20
_CITY_COUNT = 500
"""A late region change refolds every member that has ever had its city, which is then about 2% of them."""
_REGION_CHANGES = 200
_MIN_EVENTS_PER_REGION_CHANGE = 400


def to_timestamp(second):
    return ORIGIN + timedelta(seconds=second)


class Workload:
    """Each event has a second of its own, so the expected table does not depend on the order of arrival."""

    def __init__(self, project, seed, size):
        self._project, self._random = project, random.Random(seed)
        self._size, self._members = size, max(size // _EVENTS_PER_MEMBER, 100)
        self._producer = Producer(project.kafka.client_settings | {"enable.idempotence": True, "log_level": 0})
        self._clock, self._delayed_events, self._source_rows = 0, [], {}
        self.lock = threading.RLock()
        """Holding it pauses the stream."""
        self.events, self.snapshots = [], []
        self.streamed_count = self.facts = 0
        self.region_changes, self._delayed_region_changes = [], []
        """The joined table's events, as city, time and region. The region of a delete is None."""
        self.orders, self.order_versions = {}, {}
        """By order: its last fact, or None if it is deleted, and the numbers of the facts that upserted it."""

    def _generate_event(self):
        """Delay about one event in twenty."""
        rng = self._random
        if len(self._delayed_events) > 500 and rng.random() < 0.1:
            return self._delayed_events.pop(rng.randrange(len(self._delayed_events)))
        self._clock += 1
        member, sample = rng.randrange(self._members), rng.random()
        fields = dict(self._source_rows.get(member) or {"city": "c0", "name": "n0"})
        if sample < 0.05:
            fields = None
        elif sample < 0.08:
            fields["name"] = f"n{rng.randrange(50)}"
        elif sample < 0.65:
            fields["city"] = f"c{rng.randrange(_CITY_COUNT)}"
        self._source_rows[member] = fields
        event = Event(member, self._clock, fields)
        if rng.random() < 0.05:
            self._delayed_events.append(event)
            return self._generate_event()
        return event

    def generate_events(self, count):
        """Return `count` events, which the caller must deliver."""
        with self.lock:
            events = [self._generate_event() for _ in range(count)]
            self.events += events
        return [{"id": e.member, "at": to_timestamp(e.time).isoformat(), **(e.fields or {"op": "D"})} for e in events]

    def generate_snapshot(self):
        """Return a snapshot's time and rows. It lacks some members, and differs on others."""
        with self.lock:
            self._clock += 1
            live = {member: fields for member, fields in self._source_rows.items() if fields}
            for member in self._random.sample(sorted(live), len(live) // 25):
                self._source_rows[member] = live[member] | {"city": "drifted"} if member % 2 else None
            rows = {member: fields for member, fields in self._source_rows.items() if fields}
            self.snapshots.append(Snapshot(self._clock, rows))
            return to_timestamp(self._clock).isoformat(), [{"id": member, **fields} for member, fields in rows.items()]

    def stream(self, rate, done):
        last = time.monotonic()
        while not done.wait(0.05):
            with self.lock:
                now = time.monotonic()
                # After the last planned event, a low rate keeps the workers reaching their failpoints.
                self.send(int(min(now - last, 1) * rate) + 1 if self.streamed_count < self._size else 20)
                last = now

    def send(self, count):
        with self.lock:
            for event in self.generate_events(count):
                self._produce(self._project.source_topic, event, str(event["id"]))
                self.streamed_count += 1
                if self.streamed_count % _EVENTS_PER_FACT == 0:
                    self._send_fact(event)
                if self.streamed_count % max(self._size // _REGION_CHANGES, _MIN_EVENTS_PER_REGION_CHANGE) == 0:
                    self._send_region_change()

    def _send_fact(self, event):
        """A quarter of the facts move an earlier order to another member, or delete it."""
        sample = self._random.random()
        order = self._random.randrange(self.facts + 1) if sample < 0.25 else self.facts
        fact = (
            None
            if sample < 0.05
            else {"order": order, "customer": event["id"], "at": event["at"], "number": self.facts}
        )
        self._produce(self._project.settings["facts"]["orders"]["topic"], fact, str(order))
        self.orders[order] = fact
        if fact:
            self.order_versions.setdefault(order, []).append(self.facts)
        self.facts += 1

    def _send_region_change(self):
        """Send one of the last few changes, so that most are late."""
        rng, delayed = self._random, self._delayed_region_changes
        self._clock += 1
        delayed.append(
            (f"c{rng.randrange(_CITY_COUNT)}", self._clock, None if rng.random() < 0.1 else f"r{self._clock}")
        )
        if len(delayed) > 3:
            city, time, region = change = delayed.pop(rng.randrange(len(delayed)))
            row = {"city": city, "at": to_timestamp(time).isoformat(), "region": region, "op": "U" if region else "D"}
            self._produce(self._project.settings["joins"]["cities"]["topics"][0], row, city)
            self.region_changes.append(change)

    def _produce(self, topic, record, key):
        while len(self._producer) > 50_000:
            self._producer.poll(0.1)
        self._producer.produce(topic, record and json.dumps(record), key)
        self._producer.poll(0)

    def flush(self):
        assert self._producer.flush(120) == 0

    def refresh_partitions(self):
        self._producer.list_topics(self._project.source_topic, timeout=30)
