import java.io.*;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.consumer.ConsumerPartitionAssignor.Subscription;
import org.apache.kafka.clients.consumer.internals.AbstractPartitionAssignor;
import org.apache.kafka.common.*;

/**
 * Runs Java's assignors on one group for each line, such as "ab:x a: | x,yz y": members with their topics and rack, then topics a, b
 * and so on with each partition's racks. It prints each partition's owner under range, and after a bar under cooperative-sticky.
 */
public class Assign {
    public static void main(String[] args) throws IOException {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            System.out.println(owners(new RangeAssignor(), line) + "|" + owners(new CooperativeStickyAssignor(), line));
        }
    }

    static String owners(AbstractPartitionAssignor assignor, String line) {
        var halves = line.split(" \\| ");
        var members = new TreeMap<String, Subscription>();
        var wanted = new HashSet<String>();
        for (var member : halves[0].split(" ")) {
            var parts = member.split(":", -1);
            var topics = List.of(parts[0].split(""));
            wanted.addAll(topics);
            var rack = Optional.of(parts[1]).filter(name -> !name.isEmpty());
            members.put("" + members.size(), new Subscription(topics, null, List.of(), -1, rack));
        }
        var topics = new TreeMap<String, List<PartitionInfo>>();
        for (var topic : halves[1].split(" ")) {
            var name = "" + (char) ('a' + topics.size());
            var partitions = new ArrayList<PartitionInfo>();
            for (var racks : topic.split(",")) {
                var replicas = racks.chars().mapToObj(rack -> new Node(rack, "localhost", 1, "" + (char) rack)).toArray(Node[]::new);
                partitions.add(new PartitionInfo(name, partitions.size(), replicas[0], replicas, replicas));
            }
            topics.put(name, partitions);
        }
        topics.keySet().retainAll(wanted);
        var owners = new TreeMap<>(Comparator.comparing(TopicPartition::topic).thenComparing(TopicPartition::partition));
        assignor.assignPartitions(topics, members).forEach((member, share) -> share.forEach(partition -> owners.put(partition, member)));
        return String.join("", owners.values().toArray(String[]::new));
    }
}
