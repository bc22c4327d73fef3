import java.io.*;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Apache's consumer, which follows the topic args[1] on the brokers in args[0] into a map. For each line of its input it
 * reads to the end and prints that map, and then does the same from the beginning with a new consumer.
 */
public class TableReader {
    final KafkaConsumer<String, String> consumer;
    final TreeMap<String, String> map = new TreeMap<>();
    long records;

    TableReader(String servers, String topic) {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", servers, "isolation.level", "read_committed", "auto.offset.reset", "earliest",
            "fetch.max.wait.ms", 20);
        consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        consumer.assign(consumer.partitionsFor(topic).stream().map(it -> new TopicPartition(topic, it.partition())).toList());
    }

    public static void main(String[] args) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        var follower = new TableReader(args[0], args[1]);
        while (true) {
            while (!input.ready()) follower.poll();
            input.readLine();
            follower.print();
            var newcomer = new TableReader(args[0], args[1]);
            newcomer.print();
            newcomer.consumer.close();
        }
    }

    void poll() {
        for (var record : consumer.poll(Duration.ofMillis(50))) {
            records++;
            if (record.value() == null) map.remove(record.key());
            else map.put(record.key(), record.value());
        }
    }

    void print() {
        consumer.endOffsets(consumer.assignment()).forEach((partition, end) -> {
            while (consumer.position(partition) < end) poll();
        });
        System.out.println(records + " records: " + map);
    }
}
