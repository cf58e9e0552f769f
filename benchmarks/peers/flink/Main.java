import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.File;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.Stream;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.lineage.DefaultKafkaDatasetFacet;
import org.apache.flink.connector.kafka.lineage.DefaultKafkaDatasetIdentifier;
import org.apache.flink.connector.kafka.lineage.KafkaDatasetFacet;
import org.apache.flink.connector.kafka.lineage.KafkaDatasetFacetProvider;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.sink.TransactionNamingStrategy;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;

/** The rules on Flink's DataStream API in a local cluster, with RocksDB and exactly-once sinks. */
public final class Main {
    /** A source record. `value` is empty for a tombstone. It is parsed after the shuffle. */
    public static final class Input {
        public String key;
        public byte[] value;
        public long timestamp;
    }

    /** An output record. The sink is chained and objects are reused, so it is never serialized. */
    public static final class Message {
        public String topic;
        public Integer partition;
        public byte[] key, value;

        Message set(String topic, Integer partition, byte[] key, byte[] value) {
            this.topic = topic;
            this.partition = partition;
            this.key = key;
            this.value = value;
            return this;
        }
    }

    private static final class InputDeserializer implements KafkaRecordDeserializationSchema<Input> {
        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<Input> collector) {
            Input input = new Input();
            input.key = new String(Rules.stripSchema(record.key()), ISO_8859_1); // one character for each byte
            input.value = record.value() == null ? new byte[0] : record.value();
            input.timestamp = record.timestamp();
            collector.collect(input);
        }

        @Override
        public TypeInformation<Input> getProducedType() {
            return Types.POJO(Input.class);
        }
    }

    /** Declares its topics, which the sink needs in order to reuse transactional IDs. */
    private record MessageSerializer(List<String> topics)
            implements KafkaRecordSerializationSchema<Message>, KafkaDatasetFacetProvider {
        @Override
        public ProducerRecord<byte[], byte[]> serialize(Message message, KafkaSinkContext context, Long timestamp) {
            return new ProducerRecord<>(message.topic, message.partition, message.key, message.value);
        }

        @Override
        public Optional<KafkaDatasetFacet> getKafkaDatasetFacet() {
            return Optional.of(new DefaultKafkaDatasetFacet(DefaultKafkaDatasetIdentifier.ofTopics(topics)));
        }
    }

    public static void main(String[] arguments) throws Exception {
        File jobFile = new File(arguments[0]);
        Job job = new Job(jobFile);
        var environment = StreamExecutionEnvironment.createLocalEnvironment(job.workers, buildConfiguration(job));
        environment.setMaxParallelism(job.partitions);
        environment
                .fromSource(buildSource(job), WatermarkStrategy.noWatermarks(), "source")
                .keyBy(input -> input.key, Types.STRING)
                .process(new RulesFunction(jobFile), Types.POJO(Message.class))
                .sinkTo(buildSink(job));
        environment.execute(job.name);
    }

    private static KafkaSource<Input> buildSource(Job job) {
        return KafkaSource.<Input>builder()
                .setBootstrapServers(job.bootstrap)
                .setTopics(job.source)
                .setGroupId(job.name)
                .setStartingOffsets(OffsetsInitializer.earliest())
                .setDeserializer(new InputDeserializer())
                .setProperty("isolation.level", "read_committed")
                .setProperty("max.poll.records", "2000")
                .setProperty("register.consumer.metrics", "false")
                .build();
    }

    private static KafkaSink<Message> buildSink(Job job) {
        List<String> topics = Stream.concat(Rules.OUTPUTS.stream(), Stream.of("changes"))
                .map(output -> job.name + "." + output)
                .toList();
        var builder = KafkaSink.<Message>builder()
                .setBootstrapServers(job.bootstrap)
                .setRecordSerializer(new MessageSerializer(topics))
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix(job.name)
                .setTransactionNamingStrategy(TransactionNamingStrategy.POOLING)
                .setProperty("register.producer.metrics", "false");
        Job.PRODUCER_SETTINGS.forEach(builder::setProperty);
        return builder.build();
    }

    private static Configuration buildConfiguration(Job job) {
        Map<String, String> settings = new HashMap<>();
        settings.put("pipeline.object-reuse", "true");
        settings.put("pipeline.generic-types", "false"); // fail instead of falling back to Kryo
        settings.put("restart-strategy.type", "none");
        // Each checkpoint flushes RocksDB's memtables, so the interval is longer than the other peers' 1 s.
        settings.put("execution.checkpointing.interval", "5 s");
        settings.put("execution.checkpointing.mode", "EXACTLY_ONCE");
        settings.put("execution.checkpointing.incremental", "true");
        settings.put("execution.checkpointing.dir", new File(job.directory, "checkpoints").toURI().toString());
        settings.put("state.backend.type", "rocksdb");
        settings.put("state.backend.rocksdb.use-bloom-filter", "true");
        settings.put("state.backend.rocksdb.compression.per.level", "LZ4_COMPRESSION");
        settings.put("taskmanager.memory.managed.size", "1 gb");
        settings.put("io.tmp.dirs", job.directory);
        for (String key : List.of(
                "jobmanager.bind-host",
                "jobmanager.rpc.address",
                "taskmanager.bind-host",
                "taskmanager.host",
                "rest.bind-address",
                "rest.address")) {
            settings.put(key, "127.0.0.1");
        }
        return Configuration.fromMap(settings);
    }
}
