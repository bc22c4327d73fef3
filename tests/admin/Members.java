import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Arguments: the brokers, a topic of four partitions, and GROUP:PROTOCOL pairs. Each group gets two members, which
 * commit offset 2 + N on each partition N but the last. Then it prints "ready", and stays until it is killed.
 */
public class Members {
    public static void main(String[] args) {
        var members = new ArrayList<KafkaConsumer<String, String>>();
        for (String group : List.of(args).subList(2, args.length)) {
            for (String client : List.of("left", "right")) {
                Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "group.id", group.split(":")[0],
                    "group.protocol", group.split(":")[1], "client.id", client + "-" + group.split(":")[1],
                    "enable.auto.commit", false);
                var member = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
                member.subscribe(List.of(args[1]));
                members.add(member);
            }
        }
        while (!members.stream().allMatch(member -> member.assignment().size() == 2)) {
            members.forEach(member -> member.poll(Duration.ofMillis(20)));
        }
        for (var member : members) {
            var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
            for (var owned : member.assignment()) {
                if (owned.partition() < 3) {
                    var epoch = Optional.of(0).filter(any -> owned.partition() > 0);
                    offsets.put(owned, new OffsetAndMetadata(2 + owned.partition(), epoch, "caf\u00e9 \"" + owned + "\"\n"));
                }
            }
            member.commitSync(offsets);
        }
        System.out.println("ready");
        while (true) {
            members.forEach(member -> member.poll(Duration.ofMillis(200)));
        }
    }
}
