import java.util.*;
import org.apache.kafka.common.metrics.*;
import org.apache.kafka.server.telemetry.*;
import org.apache.kafka.shaded.io.opentelemetry.proto.common.v1.KeyValue;
import org.apache.kafka.shaded.io.opentelemetry.proto.metrics.v1.MetricsData;

/** A broker's plug-in that prints each data point of each push, decoded by Apache's own classes. */
public class PushPrinter implements MetricsReporter, ClientTelemetryExporterProvider {
    @Override
    public ClientTelemetryExporter clientTelemetryExporter() {
        return (context, push) -> {
            String start = "PUSH " + context.authorizableRequestContext().clientId() + (push.isTerminating() ? " last " : " more ");
            try {
                print(start, MetricsData.parseFrom(push.data()));
            } catch (Exception cause) {
                System.out.println(start + "unreadable " + cause);
            }
        };
    }

    static void print(String start, MetricsData data) {
        for (var resource : data.getResourceMetricsList()) {
            String ofClient = labels(resource.getResource().getAttributesList());
            for (var scope : resource.getScopeMetricsList()) {
                for (var metric : scope.getMetricsList()) {
                    var points = metric.hasSum() ? metric.getSum().getDataPointsList() : metric.getGauge().getDataPointsList();
                    String kind = metric.hasSum() ? metric.getSum().getAggregationTemporality().name() : "GAUGE";
                    for (var point : points) {
                        System.out.println(start + metric.getName() + " " + point.getAsDouble() + " " + kind + ofClient
                                + labels(point.getAttributesList()));
                    }
                }
            }
        }
    }

    static String labels(List<KeyValue> attributes) {
        var text = new StringBuilder();
        for (var attribute : attributes) text.append(" " + attribute.getKey() + "=" + attribute.getValue().getStringValue());
        return text.toString();
    }

    @Override public void init(List<KafkaMetric> metrics) {}
    @Override public void metricChange(KafkaMetric metric) {}
    @Override public void metricRemoval(KafkaMetric metric) {}
    @Override public void configure(Map<String, ?> settings) {}
    @Override public void close() {}
}
