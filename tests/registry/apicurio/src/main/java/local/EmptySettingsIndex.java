package local;

import io.apicurio.common.apps.config.DynamicConfigPropertyList;
import java.util.List;
import javax.enterprise.inject.Produces;
import javax.inject.Singleton;

/** The server will not start without a list of the settings that may change while it runs. */
public class EmptySettingsIndex {
    @Produces
    @Singleton
    DynamicConfigPropertyList settings() {
        return new DynamicConfigPropertyList(List.of());
    }
}
