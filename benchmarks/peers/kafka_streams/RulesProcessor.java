import java.nio.ByteBuffer;
import java.util.Objects;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.errors.StreamsException;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/** Applies the rules to one source partition, which is also the shard. */
final class RulesProcessor implements Processor<byte[], byte[], byte[], byte[]>, Rules.Store, Rules.Output {
    static final String STORE = "members";
    private static final Bytes COUNTERS = Bytes.wrap(new byte[] {0});

    private final Rules rules;
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<Bytes, byte[]> store;
    private Rules.Shard shard;
    private Bytes memberKey;
    private long timestamp;

    RulesProcessor(Job job) {
        rules = new Rules(job);
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        store = context.getStateStore(STORE);
        shard = new Rules.Shard(context.taskId().partition());
        ByteBuffer counters = ByteBuffer.wrap(Objects.requireNonNullElse(store.get(COUNTERS), new byte[16]));
        shard.keyCount = counters.getLong();
        shard.seq = counters.getLong();
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        memberKey = Bytes.wrap(Rules.stripSchema(record.key()));
        timestamp = record.timestamp();
        try {
            if (rules.apply(record.value(), timestamp, this, shard, this)) {
                store.put(COUNTERS, ByteBuffer.allocate(16).putLong(shard.keyCount).putLong(shard.seq).array());
            }
        } catch (RuntimeException error) {
            throw error; // Streams recovers from its own exception types, such as TaskMigratedException
        } catch (Exception error) {
            throw new StreamsException(error);
        }
    }

    @Override
    public void emit(String output, byte[] key, byte[] value) {
        var message = new Record<>(key, value, timestamp);
        context.forward(message, output);
        context.forward(message, "changes");
    }

    @Override
    public byte[] getMember() {
        return store.get(memberKey);
    }

    @Override
    public void putMember(byte[] member) {
        store.put(memberKey, member);
    }

    @Override
    public byte[] getChunk(int index) {
        return store.get(buildChunkKey(index));
    }

    @Override
    public void putChunk(int index, byte[] chunk) {
        store.put(buildChunkKey(index), chunk);
    }

    private Bytes buildChunkKey(int index) {
        return Bytes.wrap(ByteBuffer.allocate(memberKey.get().length + 4).put(memberKey.get()).putInt(index).array());
    }
}
