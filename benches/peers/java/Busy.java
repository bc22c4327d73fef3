// Confluent's Parallel Consumer in the scenarios of benches/busy.rs. It prints its rate, and that of the same calls without Kafka.
// Arguments: bootstrap servers, topic, group, order, the handler's time in partition 0, buffer size, bytes per partition and fetch.

import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

public class Busy {
    static final int CALLS = 64, HANDLER_MS = 10, WARM_UP_MS = 3_000, WINDOW_MS = 15_000, BARE_ROUNDS = 300;

    public static void main(String[] args) throws Exception {
        double bareRate = bareRate();
        Map<String, Object> config = Map.of(
                "bootstrap.servers", args[0],
                "group.id", args[2],
                "auto.offset.reset", "earliest",
                "enable.auto.commit", false,
                "max.poll.records", 10_000,
                "max.partition.fetch.bytes", args[6]);
        // Keys are compared with equals(), which arrays lack.
        var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new ByteArrayDeserializer());
        var options = ParallelConsumerOptions.<String, byte[]>builder()
                .consumer(consumer)
                .ordering(ParallelConsumerOptions.ProcessingOrder.valueOf(args[3]))
                .maxConcurrency(CALLS)
                .messageBufferSize(Integer.parseInt(args[5]))
                .build();
        var processor = ParallelStreamProcessor.createEosStreamProcessor(options);
        processor.subscribe(List.of(args[1]));
        AtomicLong done = new AtomicLong();
        int firstPartitionMs = Integer.parseInt(args[4]);
        processor.poll(context -> {
            sleep(context.getSingleRecord().partition() == 0 ? firstPartitionMs : HANDLER_MS);
            done.incrementAndGet();
        });

        while (done.get() == 0) sleep(1);
        sleep(WARM_UP_MS);
        long before = done.get(), start = System.nanoTime();
        sleep(WINDOW_MS);
        System.out.println((done.get() - before) * 1e9 / (System.nanoTime() - start) + " " + bareRate);
        System.exit(0);
    }

    static double bareRate() throws InterruptedException {
        long start = System.nanoTime();
        List<Thread> threads = new ArrayList<>();
        for (int call = 0; call < CALLS; call++) {
            Thread thread = new Thread(() -> {
                for (int round = 0; round < BARE_ROUNDS; round++) sleep(HANDLER_MS);
            });
            thread.start();
            threads.add(thread);
        }
        for (Thread thread : threads) thread.join();
        return CALLS * BARE_ROUNDS * 1e9 / (System.nanoTime() - start);
    }

    static void sleep(int ms) {
        try {
            Thread.sleep(ms);
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }
}
