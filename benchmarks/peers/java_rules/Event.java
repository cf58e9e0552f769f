import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import com.fasterxml.jackson.core.StreamReadFeature;
import java.io.IOException;
import java.time.LocalDate;

/** A Debezium event, parsed as a stream up to its source timestamp. */
final class Event {
    private static final JsonFactory JSON =
            JsonFactory.builder().enable(StreamReadFeature.USE_FAST_DOUBLE_PARSER).build();

    /** Indexed by column group, then by Column.index. Null for a delete. */
    Object[][] values;
    long time;

    /** A null value is a tombstone, which has only Kafka's timestamp. */
    Event(Job job, byte[] value, long timestamp) throws IOException {
        time = timestamp * 1000;
        if (value == null) return;
        try (JsonParser parser = JSON.createParser(value)) {
            parser.nextToken();
            for (String field; (field = parser.nextFieldName()) != null; ) {
                if (parser.nextToken() != JsonToken.START_OBJECT) continue;
                switch (field) {
                    case "payload" -> {} // descend into it
                    case "after" -> readRow(job, parser);
                    case "source" -> {
                        readTime(parser);
                        return;
                    }
                    default -> parser.skipChildren();
                }
            }
        }
    }

    private void readTime(JsonParser parser) throws IOException {
        for (String field; (field = parser.nextFieldName()) != null; ) {
            parser.nextToken();
            if (field.equals("ts_us")) {
                time = parser.getLongValue();
                return;
            }
        }
    }

    private void readRow(Job job, JsonParser parser) throws IOException {
        values = new Object[job.groups.size()][];
        for (int group = 0; group < values.length; group++) values[group] = new Object[job.groups.get(group).size()];
        for (String field; (field = parser.nextFieldName()) != null; ) {
            Job.Column column = job.columns.get(field);
            Object value = switch (parser.nextToken()) {
                case VALUE_STRING -> parser.getText();
                case VALUE_NUMBER_INT -> Long.valueOf(parser.getLongValue());
                case VALUE_NUMBER_FLOAT -> Double.valueOf(parser.getDoubleValue());
                case VALUE_TRUE -> Boolean.TRUE;
                case VALUE_FALSE -> Boolean.FALSE;
                default -> null;
            };
            if (column.date() && value != null) value = LocalDate.ofEpochDay((Long) value).toString();
            values[column.group()][column.index()] = value;
        }
    }
}
