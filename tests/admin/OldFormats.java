import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Scanner;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Its argument is the brokers. It takes commands from standard input, and ends the answer to each with "done".
 * "set TOPIC KEY VALUE" changes a topic's setting. "read TOPIC OFFSET" prints partition 0 from there to its end.
 */
public class OldFormats {
    public static void main(String[] args) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "fetch.max.wait.ms", 10);
        try (var admin = Admin.create(settings);
             var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            var input = new Scanner(System.in);
            while (input.hasNext()) {
                String command = input.next();
                String topic = input.next();
                if (command.equals("set")) {
                    var change = new AlterConfigOp(new ConfigEntry(input.next(), input.next()), AlterConfigOp.OpType.SET);
                    var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
                    admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();
                } else {
                    read(consumer, new TopicPartition(topic, 0), input.nextLong());
                }
                System.out.println("done");
            }
        }
    }

    static void read(KafkaConsumer<String, String> consumer, TopicPartition partition, long from) {
        consumer.assign(List.of(partition));
        consumer.seek(partition, from);
        long end = consumer.endOffsets(List.of(partition)).get(partition);
        while (consumer.position(partition) < end) {
            for (var record : consumer.poll(Duration.ofMillis(100))) {
                System.out.printf("%d %d %b %d %s %s%n", record.offset(), record.timestamp(),
                    record.timestampType() == TimestampType.LOG_APPEND_TIME, record.leaderEpoch().orElse(-1),
                    record.key(), record.value());
            }
        }
    }
}
