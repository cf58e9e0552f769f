import com.fasterxml.jackson.core.io.SerializedString;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** The parameters of one run, read from the benchmark's job.json. */
final class Job {
    /** Values are kept in one array per SCD type, and one for the business key. */
    static final int KEY = 3;

    static final Map<String, String> PRODUCER_SETTINGS = Map.of(
            "transaction.timeout.ms", "60000",
            "compression.type", "lz4",
            "batch.size", String.valueOf(256 << 10),
            "buffer.memory", String.valueOf(128 << 20),
            "linger.ms", "50",
            "retry.backoff.ms", "10");

    record Column(SerializedString name, int group, int index, boolean date) {}

    final String name, bootstrap, source, directory;
    final int partitions, workers;
    final Map<String, Column> columns = new HashMap<>();
    final List<List<Column>> groups =
            List.of(new ArrayList<>(), new ArrayList<>(), new ArrayList<>(), new ArrayList<>());

    Job(File file) throws IOException {
        JsonNode job = new ObjectMapper().readTree(file);
        name = job.get("name").asText();
        bootstrap = job.get("bootstrap").asText();
        source = job.get("source").asText();
        directory = job.get("directory").asText();
        partitions = job.get("partitions").asInt();
        workers = job.get("workers").asInt();
        for (JsonNode each : job.get("columns")) {
            String field = each.get(0).asText().intern();
            int group = each.get(2).isNull() ? KEY : each.get(2).asInt();
            boolean date = each.get(1).asText().equals("date");
            Column column = new Column(new SerializedString(field), group, groups.get(group).size(), date);
            groups.get(group).add(column);
            columns.put(field, column);
        }
    }
}
