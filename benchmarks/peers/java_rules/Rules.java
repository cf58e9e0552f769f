import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;

/** Types 0, 1 and 2 and deletes, for both Java peers. Late events are dropped. Not thread-safe. */
final class Rules {
    static final List<String> OUTPUTS = List.of("new", "new_scd2", "expired_scd2", "updated_scd1", "deleted");

    /** The stored state of the current event's member. */
    interface Store {
        /** Returns null for an unknown member. */
        byte[] getMember() throws Exception;

        void putMember(byte[] member) throws Exception;

        byte[] getChunk(int index) throws Exception;

        void putChunk(int index, byte[] chunk) throws Exception;
    }

    /** Receives each message once, and must publish it to the topic of `output` and to `changes`. */
    interface Output {
        void emit(String output, byte[] key, byte[] value);
    }

    /** The counters of one shard. The caller persists them. */
    static final class Shard {
        final int index;
        long keyCount, seq;

        Shard(int index) {
            this.index = index;
        }
    }

    /** Closed rows move out of the member's record in chunks of this size, so that it stays small. */
    private static final int CHUNK_SIZE = 32;

    private final Job job;
    private final MessageEncoder encoder;
    private final ByteBuffer buffer = ByteBuffer.allocate(1 << 20);
    private final List<MessageEncoder.Change> changes = new ArrayList<>();

    Rules(Job job) {
        this.job = job;
        encoder = new MessageEncoder(job);
    }

    /** Applies one Kafka record, and returns whether it published a message and so changed `shard`. */
    boolean apply(byte[] value, long timestamp, Store store, Shard shard, Output output) throws Exception {
        Event event = new Event(job, value, timestamp);
        byte[] stored = store.getMember();
        Member member = stored == null ? null : Member.read(ByteBuffer.wrap(stored));
        if (member != null && event.time < member.time) return false;
        Member.Version current = member == null ? null : member.versions.get(member.versions.size() - 1);
        if (current != null && current.validTo != null) current = null;
        changes.clear();
        if (event.values != null) {
            if (member == null) {
                member = new Member();
                member.key = event.values[Job.KEY];
                member.type0 = event.values[0];
                member.type1 = event.values[1];
            }
            upsert(member, current, event, store, shard);
        } else if (current != null) {
            current.validTo = formatTimestamp(event.time);
            changes.add(new MessageEncoder.Change("deleted", "delete", current, List.of()));
        } else return false;
        member.time = event.time;
        save(member, store);
        publish(member, shard, output);
        return !changes.isEmpty();
    }

    private void upsert(Member member, Member.Version current, Event event, Store store, Shard shard) throws Exception {
        List<Job.Column> overwritten = findChangedColumns(1, member.type1, event.values[1]);
        member.type1 = event.values[1];
        for (Job.Column column : job.groups.get(0)) {
            if (member.type0[column.index()] == null && event.values[0][column.index()] != null) {
                member.type0[column.index()] = event.values[0][column.index()];
                overwritten.add(column);
            }
        }
        List<Job.Column> changed = current == null ? List.of() : findChangedColumns(2, current.type2, event.values[2]);
        if (!overwritten.isEmpty()) {
            List<Member.Version> rows = new ArrayList<>();
            for (int chunk = 0; chunk < member.chunks; chunk++) {
                rows.addAll(Member.readVersions(ByteBuffer.wrap(store.getChunk(chunk))));
            }
            rows.addAll(member.versions);
            if (!changed.isEmpty()) rows.remove(rows.size() - 1);
            for (var row : rows) changes.add(new MessageEncoder.Change("updated_scd1", "scd1", row, overwritten));
        }
        if (current != null && changed.isEmpty()) return;
        Member.Version version = new Member.Version();
        version.surrogateKey = 1 + shard.keyCount++ * job.partitions + shard.index;
        version.type2 = event.values[2];
        version.validFrom = formatTimestamp(event.time);
        member.versions.add(version);
        if (current == null) {
            changes.add(new MessageEncoder.Change("new", "insert", version, changed));
        } else {
            current.validTo = version.validFrom;
            changes.add(new MessageEncoder.Change("expired_scd2", "scd2", current, changed));
            changes.add(new MessageEncoder.Change("new_scd2", "scd2", version, changed));
        }
    }

    private void save(Member member, Store store) throws Exception {
        if (member.versions.size() > CHUNK_SIZE) {
            List<Member.Version> oldest = member.versions.subList(0, CHUNK_SIZE);
            Member.writeVersions(buffer, oldest);
            store.putChunk(member.chunks++, takeBytes());
            oldest.clear();
        }
        member.write(buffer);
        store.putMember(takeBytes());
    }

    private void publish(Member member, Shard shard, Output output) throws IOException {
        long last = shard.seq + changes.size();
        for (MessageEncoder.Change change : changes) {
            byte[] value = encoder.encode(member, change, shard.index, ++shard.seq, shard.seq == last);
            output.emit(change.output(), Long.toString(change.row().surrogateKey).getBytes(US_ASCII), value);
        }
    }

    private List<Job.Column> findChangedColumns(int group, Object[] before, Object[] after) {
        List<Job.Column> columns = new ArrayList<>();
        for (Job.Column column : job.groups.get(group)) {
            if (!Objects.equals(before[column.index()], after[column.index()])) columns.add(column);
        }
        return columns;
    }

    private byte[] takeBytes() {
        byte[] bytes = Arrays.copyOf(buffer.array(), buffer.position());
        buffer.clear();
        return bytes;
    }

    /** The key's last object is its payload, with or without a schema before it. */
    static byte[] stripSchema(byte[] key) {
        int start = key.length - 1;
        while (key[start] != '{') start--;
        return start == 0 ? key : Arrays.copyOfRange(key, start, key.length);
    }

    private static String formatTimestamp(long microseconds) {
        return Instant.EPOCH.plus(microseconds, ChronoUnit.MICROS).toString();
    }
}
