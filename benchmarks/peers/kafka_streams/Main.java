import java.io.File;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.Set;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.StreamPartitioner;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.apache.kafka.streams.state.Stores;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.Cache;
import org.rocksdb.CompressionType;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;

/** The rules on Kafka Streams' Processor API, with RocksDB and exactly_once_v2. */
public final class Main {
    public static void main(String[] arguments) throws Exception {
        Job job = new Job(new File(arguments[0]));
        KafkaStreams streams = new KafkaStreams(buildTopology(job), buildSettings(job));
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        streams.start();
    }

    private static Topology buildTopology(Job job) {
        var bytes = new ByteArraySerializer();
        var store = Stores.keyValueStoreBuilder(
                Stores.persistentKeyValueStore(RulesProcessor.STORE), Serdes.Bytes(), Serdes.ByteArray());
        Topology topology = new Topology()
                .addSource("source", new ByteArrayDeserializer(), new ByteArrayDeserializer(), job.source)
                .addProcessor("rules", () -> new RulesProcessor(job), "source")
                .addStateStore(store.withCachingEnabled(), "rules");
        for (String output : Rules.OUTPUTS) {
            topology.addSink(output, job.name + "." + output, bytes, bytes, "rules");
        }
        StreamPartitioner<byte[], byte[]> byShard =
                (topic, key, value, partitions) -> Optional.of(Set.of(getShard(key, partitions)));
        return topology.addSink("changes", job.name + ".changes", bytes, bytes, byShard, "rules");
    }

    private static int getShard(byte[] surrogateKey, int shardCount) {
        long number = 0;
        for (byte digit : surrogateKey) number = number * 10 + digit - '0';
        return (int) ((number - 1) % shardCount);
    }

    private static Properties buildSettings(Job job) {
        Properties settings = new Properties();
        settings.put("application.id", job.name);
        settings.put("bootstrap.servers", job.bootstrap);
        settings.put("state.dir", job.directory + "/state");
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("num.stream.threads", job.workers);
        settings.put("commit.interval.ms", 1000);
        settings.put("statestore.cache.max.bytes", 256L << 20);
        settings.put("rocksdb.config.setter", RocksDbSettings.class);
        Job.PRODUCER_SETTINGS.forEach((key, value) -> settings.put("producer." + key, value));
        return settings;
    }

    /** Streams already gives each store a Bloom filter. */
    public static final class RocksDbSettings implements RocksDBConfigSetter {
        private static final Cache CACHE = new LRUCache(512L << 20);

        @Override
        public void setConfig(String store, Options options, Map<String, Object> settings) {
            var table = (BlockBasedTableConfig) options.tableFormatConfig();
            options.setTableFormatConfig(table.setBlockCache(CACHE));
            options.setCompressionType(CompressionType.LZ4_COMPRESSION);
        }

        @Override
        public void close(String store, Options options) {}
    }
}
