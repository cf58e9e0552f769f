import static org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO;
import static org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo.LONG_PRIMITIVE_ARRAY_TYPE_INFO;

import java.io.File;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.state.MapState;
import org.apache.flink.api.common.state.MapStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.runtime.state.KeyGroupRangeAssignment;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.util.Collector;

/** Applies the rules to keyed state. A key group is a shard, whose counters are operator state. */
final class RulesFunction extends KeyedProcessFunction<String, Main.Input, Main.Message>
        implements CheckpointedFunction, Rules.Store, Rules.Output {
    private final File jobFile;
    private transient Rules rules;
    private transient Map<String, String> topics;
    private transient String changesTopic;
    private transient ValueState<byte[]> member;
    private transient MapState<Integer, byte[]> chunks;
    private transient ListState<long[]> counters;
    private transient Rules.Shard[] shards;
    private transient Rules.Shard shard;
    private transient Main.Message message;
    private transient Collector<Main.Message> collector;

    RulesFunction(File jobFile) {
        this.jobFile = jobFile;
    }

    @Override
    public void initializeState(FunctionInitializationContext context) throws Exception {
        var task = getRuntimeContext().getTaskInfo();
        shards = new Rules.Shard[task.getMaxNumberOfParallelSubtasks()];
        var keyGroups = KeyGroupRangeAssignment.computeKeyGroupRangeForOperatorIndex(
                shards.length, task.getNumberOfParallelSubtasks(), task.getIndexOfThisSubtask());
        for (int index : keyGroups) shards[index] = new Rules.Shard(index);
        // With union state each subtask finds its key groups' counters after rescaling.
        counters = context.getOperatorStateStore()
                .getUnionListState(new ListStateDescriptor<>("counters", LONG_PRIMITIVE_ARRAY_TYPE_INFO));
        for (long[] saved : counters.get()) {
            if (shards[(int) saved[0]] instanceof Rules.Shard owned) {
                owned.keyCount = saved[1];
                owned.seq = saved[2];
            }
        }
    }

    @Override
    public void snapshotState(FunctionSnapshotContext context) throws Exception {
        counters.update(Arrays.stream(shards)
                .filter(Objects::nonNull)
                .map(owned -> new long[] {owned.index, owned.keyCount, owned.seq})
                .toList());
    }

    @Override
    public void open(OpenContext context) throws Exception {
        Job job = new Job(jobFile);
        rules = new Rules(job);
        message = new Main.Message();
        changesTopic = job.name + ".changes";
        topics = new HashMap<>();
        for (String output : Rules.OUTPUTS) topics.put(output, job.name + "." + output);
        member = getRuntimeContext().getState(new ValueStateDescriptor<>("member", BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
        chunks = getRuntimeContext()
                .getMapState(new MapStateDescriptor<>("chunks", Types.INT, BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
    }

    @Override
    public void processElement(Main.Input input, Context context, Collector<Main.Message> collector) throws Exception {
        this.collector = collector;
        shard = shards[KeyGroupRangeAssignment.assignToKeyGroup(context.getCurrentKey(), shards.length)];
        rules.apply(input.value.length == 0 ? null : input.value, input.timestamp, this, shard, this);
    }

    @Override
    public void emit(String output, byte[] key, byte[] value) {
        collector.collect(message.set(topics.get(output), null, key, value));
        collector.collect(message.set(changesTopic, shard.index, key, value));
    }

    @Override
    public byte[] getMember() throws Exception {
        return member.value();
    }

    @Override
    public void putMember(byte[] value) throws Exception {
        member.update(value);
    }

    @Override
    public byte[] getChunk(int index) throws Exception {
        return chunks.get(index);
    }

    @Override
    public void putChunk(int index, byte[] chunk) throws Exception {
        chunks.put(index, chunk);
    }
}
