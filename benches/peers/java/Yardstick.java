import java.nio.ByteBuffer;
import java.nio.file.*;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/** The Apache Java client under the driver contract of docs/performance.md. */
public class Yardstick {
    static final Map<String, String> ARGS = new HashMap<>();
    static byte[][] values, keys;
    static long sum;

    static int number(String name) {
        return Integer.parseInt(ARGS.get(name));
    }

    /** The tuning is left out under settings=default. */
    static Map<String, Object> config(Map<String, Object> always, Map<String, Object> tuning) {
        var config = new HashMap<>(always);
        config.put("bootstrap.servers", ARGS.get("bootstrap"));
        if (!ARGS.containsKey("settings")) config.putAll(tuning);
        return config;
    }

    static ProducerRecord<byte[], byte[]> record(String topic, int i) {
        byte[] key = keys.length == 0 ? null : keys[i % keys.length];
        return new ProducerRecord<>(topic, key, values[i % values.length]);
    }

    static long produce(int n) throws Exception {
        var config = config(Map.of("compression.type", ARGS.get("codec")), Map.of(
            "acks", "all", "enable.idempotence", true, "linger.ms", 5, "batch.size", 256 << 10,
            "buffer.memory", 64 << 20, "send.buffer.bytes", -1));
        var acked = new AtomicLong();
        Callback count = (metadata, error) -> acked.addAndGet(error == null ? 1 : 0);
        String topic = ARGS.get("topic");
        try (var producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer())) {
            if (ARGS.containsKey("awaiting")) {
                int senders = number("awaiting");
                var threads = Executors.newFixedThreadPool(senders);
                threads.invokeAll(IntStream.range(0, senders).<Callable<Void>>mapToObj(first -> () -> {
                    for (int i = first; i < n; i += senders) producer.send(record(topic, i), count).get();
                    return null;
                }).toList());
                threads.shutdown();
            } else {
                for (int i = 0; i < n; i++) producer.send(record(topic, i), count);
            }
        }
        return acked.get();
    }

    static long consume(int n) {
        var config = config(Map.of("auto.offset.reset", "earliest"), Map.of(
            "max.poll.records", 10_000, "check.crcs", true, "receive.buffer.bytes", -1));
        if (ARGS.containsKey("group")) config.put("group.id", UUID.randomUUID().toString());
        long records = 0;
        sum = 0;
        try (var consumer = new KafkaConsumer<>(config, new ByteBufferDeserializer(), new ByteBufferDeserializer())) {
            if (ARGS.containsKey("group")) {
                consumer.subscribe(List.of(ARGS.get("topic")));
            } else {
                consumer.assign(IntStream.range(0, number("partitions"))
                    .mapToObj(p -> new TopicPartition(ARGS.get("topic"), p)).toList());
            }
            while (records < n) records += touch(consumer.poll(Duration.ofSeconds(1)));
        }
        return records;
    }

    /** Each poll accepts the records of the one before it. */
    static long share(int n, String group) {
        var config = config(Map.of("group.id", group), Map.of(
            "max.poll.records", 10_000, "check.crcs", true, "receive.buffer.bytes", -1));
        long records = 0;
        sum = 0;
        try (var consumer = new KafkaShareConsumer<>(config, new ByteBufferDeserializer(), new ByteBufferDeserializer())) {
            consumer.subscribe(List.of(ARGS.get("topic")));
            while (records < n) records += touch(consumer.poll(Duration.ofSeconds(1)));
            consumer.commitSync();
        }
        return records;
    }

    static int touch(ConsumerRecords<ByteBuffer, ByteBuffer> records) {
        for (var record : records) {
            ByteBuffer value = record.value();
            sum += value.remaining() + (value.get(value.limit() - 1) & 0xff);
        }
        return records.count();
    }

    static long pass(int n, String shareGroup) throws Exception {
        return switch (ARGS.get("mode")) {
            case "produce" -> produce(n);
            case "share" -> share(n, shareGroup);
            default -> consume(n);
        };
    }

    static double cpuSeconds() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos() / 1e9;
    }

    public static void main(String[] argv) throws Exception {
        for (String arg : argv) ARGS.put(arg.split("=", 2)[0], arg.split("=", 2)[1]);
        byte[] corpus = Files.readAllBytes(Path.of(ARGS.get("corpus")));
        int size = number("size"), n = number("records");
        values = IntStream.range(0, corpus.length / size)
            .mapToObj(i -> Arrays.copyOfRange(corpus, i * size, (i + 1) * size)).toArray(byte[][]::new);
        keys = IntStream.range(0, number("keys"))
            .mapToObj(k -> "key-%08d".formatted(k).getBytes()).toArray(byte[][]::new);

        pass(number("warmup"), ARGS.get("warmup_share_group"));
        long start = System.nanoTime();
        double cpu = cpuSeconds();
        long records = pass(n, ARGS.get("share_group"));
        if (records != n) throw new IllegalStateException(records + " of " + n + " records");
        System.out.printf(Locale.ROOT, "{\"records\":%d,\"sum\":%d,\"wall_s\":%f,\"cpu_s\":%f}%n",
            n, sum, (System.nanoTime() - start) / 1e9, cpuSeconds() - cpu);
    }
}
