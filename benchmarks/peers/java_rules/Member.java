import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** A member's stored record, and its binary encoding. */
final class Member {
    static final class Version {
        long surrogateKey;
        Object[] type2;
        String validFrom, validTo;
    }

    long time;
    int chunks;
    Object[] key, type0, type1;
    List<Version> versions = new ArrayList<>();

    static Member read(ByteBuffer in) {
        Member member = new Member();
        member.time = in.getLong();
        member.chunks = in.getInt();
        member.key = readValues(in);
        member.type0 = readValues(in);
        member.type1 = readValues(in);
        member.versions = readVersions(in);
        return member;
    }

    void write(ByteBuffer out) {
        out.putLong(time).putInt(chunks);
        writeValues(out, key);
        writeValues(out, type0);
        writeValues(out, type1);
        writeVersions(out, versions);
    }

    static List<Version> readVersions(ByteBuffer in) {
        List<Version> versions = new ArrayList<>();
        while (in.hasRemaining()) {
            Version version = new Version();
            version.surrogateKey = in.getLong();
            version.type2 = readValues(in);
            version.validFrom = (String) readValue(in);
            version.validTo = (String) readValue(in);
            versions.add(version);
        }
        return versions;
    }

    static void writeVersions(ByteBuffer out, List<Version> versions) {
        for (Version version : versions) {
            out.putLong(version.surrogateKey);
            writeValues(out, version.type2);
            writeValue(out, version.validFrom);
            writeValue(out, version.validTo);
        }
    }

    private static Object[] readValues(ByteBuffer in) {
        Object[] values = new Object[in.getShort()];
        for (int index = 0; index < values.length; index++) values[index] = readValue(in);
        return values;
    }

    private static void writeValues(ByteBuffer out, Object[] values) {
        out.putShort((short) values.length);
        for (Object value : values) writeValue(out, value);
    }

    private static Object readValue(ByteBuffer in) {
        return switch (in.get()) {
            case 's' -> {
                int length = in.getChar(), start = in.position();
                in.position(start + length);
                yield new String(in.array(), start, length, UTF_8);
            }
            case 'i' -> Long.valueOf(in.getLong());
            case 'd' -> Double.valueOf(in.getDouble());
            case 't' -> Boolean.TRUE;
            case 'f' -> Boolean.FALSE;
            default -> null;
        };
    }

    private static void writeValue(ByteBuffer out, Object value) {
        if (value instanceof String text) {
            byte[] bytes = text.getBytes(UTF_8);
            out.put((byte) 's').putChar((char) bytes.length).put(bytes);
        } else if (value instanceof Long number) out.put((byte) 'i').putLong(number);
        else if (value instanceof Double number) out.put((byte) 'd').putDouble(number);
        else if (value instanceof Boolean flag) out.put((byte) (flag ? 't' : 'f'));
        else out.put((byte) 'n');
    }
}
