import java.util.*;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.ConsumerConfig;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.common.config.*;
import org.apache.kafka.common.serialization.*;

/** Creates the SCRAM users on the broker at args[0], and prints every setting of Java's clients as their logs do. */
public class Setup {
    public static void main(String[] args) throws Exception {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", args[0],
            "key.serializer", StringSerializer.class, "value.serializer", StringSerializer.class,
            "key.deserializer", StringDeserializer.class, "value.deserializer", StringDeserializer.class);
        try (Admin admin = Admin.create(settings)) {
            for (ScramMechanism mechanism : List.of(ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512)) {
                ScramCredentialInfo info = new ScramCredentialInfo(mechanism, 4096);
                admin.alterUserScramCredentials(List.of(
                    new UserScramCredentialUpsertion("alice", info, "alice-hunter2"),
                    new UserScramCredentialUpsertion("ou=a,b", info, "p\u00e4ss\u00a0\u2168"))).all().get();
            }
        }
        for (AbstractConfig config : List.of(
                new ProducerConfig(settings), new ConsumerConfig(settings), new AdminClientConfig(settings))) {
            System.out.println("[2025-03-01 10:15:00,123] INFO " + config.getClass().getSimpleName() + " values: ");
            new TreeMap<>(config.values()).forEach((key, value) -> System.out.println("\t" + key + " = " + value));
            System.out.println(" (" + config.getClass().getName() + ")");
        }
    }
}
