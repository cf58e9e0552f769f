import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.core.StreamWriteFeature;
import com.fasterxml.jackson.core.io.SerializedString;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.util.List;

/** Writes row messages through one generator and buffer. */
final class MessageEncoder {
    record Change(String output, String reason, Member.Version row, List<Job.Column> changed) {}

    private static final JsonFactory JSON = JsonFactory.builder()
            .enable(StreamWriteFeature.USE_FAST_DOUBLE_WRITER)
            .build()
            .setRootValueSeparator(null);
    private static final SerializedString SURROGATE_KEY = new SerializedString("surrogate_key"),
            VALID_FROM = new SerializedString("valid_from"),
            VALID_TO = new SerializedString("valid_to"),
            IS_CURRENT = new SerializedString("is_current"),
            IS_INFERRED = new SerializedString("is_inferred"),
            OUTPUT = new SerializedString("_output"),
            REASON = new SerializedString("_reason"),
            CHANGED = new SerializedString("_changed"),
            SHARD = new SerializedString("_shard"),
            SEQ = new SerializedString("_seq"),
            LAST = new SerializedString("_last");

    private final Job job;
    private final ByteArrayOutputStream buffer = new ByteArrayOutputStream();
    private JsonGenerator json;

    MessageEncoder(Job job) {
        this.job = job;
    }

    byte[] encode(Member member, Change change, long shard, long seq, boolean last) throws IOException {
        if (json == null) json = JSON.createGenerator(buffer);
        Member.Version row = change.row();
        json.writeStartObject();
        writeField(SURROGATE_KEY, row.surrogateKey);
        writeGroup(Job.KEY, member.key);
        writeGroup(0, member.type0);
        writeGroup(1, member.type1);
        writeGroup(2, row.type2);
        writeField(VALID_FROM, row.validFrom);
        writeField(VALID_TO, row.validTo);
        writeField(IS_CURRENT, row.validTo == null);
        writeField(IS_INFERRED, false);
        writeField(OUTPUT, change.output());
        writeField(REASON, change.reason());
        json.writeFieldName(CHANGED);
        json.writeStartArray();
        for (Job.Column column : change.changed()) json.writeString(column.name());
        json.writeEndArray();
        writeField(SHARD, shard);
        writeField(SEQ, seq);
        writeField(LAST, last);
        json.writeEndObject();
        json.flush();
        byte[] message = buffer.toByteArray();
        buffer.reset();
        return message;
    }

    private void writeGroup(int group, Object[] values) throws IOException {
        for (Job.Column column : job.groups.get(group)) writeField(column.name(), values[column.index()]);
    }

    private void writeField(SerializedString name, Object value) throws IOException {
        json.writeFieldName(name);
        if (value instanceof String text) json.writeString(text);
        else if (value instanceof Long number) json.writeNumber(number);
        else if (value instanceof Double number) json.writeNumber(number);
        else if (value instanceof Boolean flag) json.writeBoolean(flag);
        else json.writeNull();
    }
}
