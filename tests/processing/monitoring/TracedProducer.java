import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import io.opentelemetry.context.propagation.ContextPropagators;
import io.opentelemetry.instrumentation.kafkaclients.v2_6.KafkaTelemetry;
import io.opentelemetry.sdk.OpenTelemetrySdk;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.*;
import java.util.Map;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.StringSerializer;

/** Sends the values from args[2] on to the topic args[1] in one trace, through OpenTelemetry's own wrapper. */
public class TracedProducer {
    public static void main(String[] args) throws Exception {
        var propagators = ContextPropagators.create(W3CTraceContextPropagator.getInstance());
        var spans = SdkTracerProvider.builder().addSpanProcessor(SimpleSpanProcessor.create(SpanExporter.composite()));
        var telemetry = OpenTelemetrySdk.builder().setTracerProvider(spans.build()).setPropagators(propagators).build();
        var plain = new KafkaProducer<>(
                Map.<String, Object>of("bootstrap.servers", args[0]), new StringSerializer(), new StringSerializer());
        var checkout = telemetry.getTracer("shop").spanBuilder("checkout").startSpan();
        try (var producer = KafkaTelemetry.create(telemetry).wrap(plain); var scope = checkout.makeCurrent()) {
            for (int i = 2; i < args.length; i++) producer.send(new ProducerRecord<>(args[1], args[i])).get();
        }
        System.out.println(checkout.getSpanContext().getTraceId());
    }
}
