import java.io.*;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/**
 * Apache's client on the brokers in args[0], steered through its input. It prints "done" after each command:
 * "write TOPIC CODEC" writes the sample, "transact TOPIC" commits, aborts and commits, and "read TOPIC" prints
 * what a read_committed consumer gets.
 */
public class Peer {
    static String servers;

    public static void main(String[] args) throws Exception {
        servers = args[0];
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; System.out.println("done")) {
            String[] words = line.split(" ");
            switch (words[0]) {
                case "write" -> write(words[1], words[2]);
                case "transact" -> transact(words[1]);
                default -> read(words[1]);
            }
        }
    }

    static KafkaProducer<String, String> producer(String key, String value) {
        Map<String, Object> settings = Map.of("bootstrap.servers", servers, "batch.size", 1 << 19, key, value);
        return new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
    }

    static void write(String topic, String codec) throws Exception {
        var sent = new ArrayList<java.util.concurrent.Future<RecordMetadata>>();
        try (var producer = producer("compression.type", codec)) {
            for (int i = 0; i < 400; i++) {
                String key = i % 10 == 0 ? null : i % 10 == 1 ? "" : "k".repeat(i % 7) + i;
                String value = i % 9 == 0 ? null : i % 9 == 1 ? "" : ("v" + i).repeat(i == 200 ? 50_000 : i);
                var record = new ProducerRecord<>(topic, key == null ? 0 : null, timestamp(i), key, value);
                if (i % 3 == 0) record.headers().add("h", "1".getBytes()).add("h", null).add("", new byte[0]);
                sent.add(producer.send(record));
            }
        }
        for (var delivery : sent) delivery.get();
    }

    static Long timestamp(int i) {
        return 1_700_000_000_000L + (i % 2 == 0 ? i : -i) * 86_400_000L;
    }

    static void transact(String topic) {
        try (var producer = producer("transactional.id", topic)) {
            producer.initTransactions();
            for (String value : List.of("first", "aborted", "last")) {
                producer.beginTransaction();
                for (int partition = 0; partition < 2; partition++) {
                    producer.send(new ProducerRecord<>(topic, partition, 1L, null, value));
                }
                producer.flush();
                if (value.equals("aborted")) producer.abortTransaction();
                else producer.commitTransaction();
            }
        }
    }

    static void read(String topic) {
        try (var consumer = consumer("read_committed"); var probe = consumer("read_uncommitted")) {
            for (int number = 0; number < consumer.partitionsFor(topic).size(); number++) {
                var partition = new TopicPartition(topic, number);
                long end = probe.endOffsets(List.of(partition)).get(partition);
                consumer.assign(List.of(partition));
                while (consumer.position(partition) < end) consumer.poll(Duration.ofMillis(50)).forEach(Peer::print);
            }
        }
    }

    static KafkaConsumer<String, String> consumer(String isolation) {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", servers, "isolation.level", isolation, "auto.offset.reset", "earliest",
            "fetch.max.wait.ms", 20);
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }

    static void print(ConsumerRecord<String, String> record) {
        var line = new StringBuilder(record.partition() + " " + record.timestamp() + " " + record.key() + " " + record.value());
        record.headers().forEach(it -> line.append(" " + it.key() + "=" + (it.value() == null ? null : new String(it.value()))));
        System.out.println(line);
    }
}
