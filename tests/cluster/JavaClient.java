import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.*;

/**
 * Under each group protocol: writes to "in", copies that to "out" in one aborted and one committed transaction,
 * and prints what a read_committed member then finds there. The argument is bootstrap.servers.
 */
public class JavaClient {
    static String servers;

    public static void main(String[] args) {
        servers = args[0];
        for (String protocol : List.of("classic", "consumer")) {
            String in = "in-" + protocol, out = "out-" + protocol;
            try (var producer = producer(Map.of("compression.type", "lz4"))) {
                for (int i = 0; i < 6; i++) producer.send(new ProducerRecord<>(in, i % 3, null, "v" + i));
            }
            try (var consumer = consumer(protocol, in); var producer = producer(Map.of("transactional.id", protocol))) {
                List<String> values = read(consumer, 6);
                Map<org.apache.kafka.common.TopicPartition, OffsetAndMetadata> offsets = new HashMap<>();
                consumer.assignment().forEach(p -> offsets.put(p, new OffsetAndMetadata(consumer.position(p))));
                producer.initTransactions();
                for (boolean commit : new boolean[] {false, true}) {
                    producer.beginTransaction();
                    values.forEach(value -> producer.send(new ProducerRecord<>(out, commit ? value : "aborted")));
                    producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
                    producer.flush();
                    if (commit) producer.commitTransaction(); else producer.abortTransaction();
                }
                long committed = consumer.committed(offsets.keySet()).values().stream().mapToLong(o -> o.offset()).sum();
                System.out.println(protocol + " committed " + committed);
            }
            try (var consumer = consumer(protocol, out)) {
                System.out.println(protocol + " read " + read(consumer, 6));
            }
        }
    }

    static KafkaProducer<String, String> producer(Map<String, Object> settings) {
        Map<String, Object> config = new HashMap<>(settings);
        config.put("bootstrap.servers", servers);
        return new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
    }

    static KafkaConsumer<String, String> consumer(String protocol, String topic) {
        Map<String, Object> config = Map.of("bootstrap.servers", servers, "group.id", topic, "group.protocol", protocol,
            "auto.offset.reset", "earliest", "isolation.level", "read_committed", "enable.auto.commit", false);
        var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of(topic));
        return consumer;
    }

    static List<String> read(KafkaConsumer<String, String> consumer, int count) {
        List<String> values = new ArrayList<>();
        while (values.size() < count) consumer.poll(Duration.ofMillis(100)).forEach(record -> values.add(record.value()));
        Collections.sort(values);
        return values;
    }
}
