import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.net.*;
import java.nio.charset.StandardCharsets;
import java.security.*;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import javax.security.auth.callback.*;
import javax.security.auth.login.AppConfigurationEntry;
import javax.security.sasl.*;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;
import org.apache.kafka.common.security.plain.PlainLoginModule;
import software.amazon.awssdk.auth.credentials.*;
import software.amazon.awssdk.auth.signer.Aws4Signer;
import software.amazon.awssdk.auth.signer.params.Aws4PresignerParams;
import software.amazon.awssdk.http.*;
import software.amazon.awssdk.regions.Region;

/**
 * A broker's side of the logins of Amazon MSK and of Google's service. AWS's own signer checks each signature.
 * Every secret key is its id followed by "-hunter2", and the region is us-east-1. A session ends with its request.
 */
public class CloudLogins extends PlainLoginModule {
    static final String MECHANISM = "AWS_MSK_IAM";
    static final ObjectMapper JSON = new ObjectMapper();

    static {
        Provider provider = new Provider(MECHANISM, "1", MECHANISM) {};
        provider.put("SaslServerFactory." + MECHANISM, IamFactory.class.getName());
        Security.addProvider(provider);
    }

    /** Gives when the request expires, in milliseconds since the epoch. */
    static long verify(String host, Map<String, String> fields) {
        String id = fields.get("x-amz-credential").split("/")[0], token = fields.get("x-amz-security-token");
        AwsCredentials keys = token == null
            ? AwsBasicCredentials.create(id, id + "-hunter2")
            : AwsSessionCredentials.create(id, id + "-hunter2", token);
        Instant signed = DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX").parse(fields.get("x-amz-date"), Instant::from);
        Instant expiry = signed.plusSeconds(Long.parseLong(fields.get("x-amz-expires")));
        SdkHttpFullRequest unsigned = SdkHttpFullRequest.builder()
            .protocol("https").host(host).method(SdkHttpMethod.GET)
            .putRawQueryParameter("Action", "kafka-cluster:Connect").build();
        Aws4PresignerParams how = Aws4PresignerParams.builder()
            .signingName("kafka-cluster").signingRegion(Region.US_EAST_1).awsCredentials(keys)
            .signingClockOverride(Clock.fixed(signed, ZoneOffset.UTC)).expirationTime(expiry).build();
        Aws4Signer.create().presign(unsigned, how).rawQueryParameters().forEach((name, expected) ->
            require(expected.get(0).equals(fields.get(name.toLowerCase())), name));
        require(expiry.isAfter(Instant.now()), "expired");
        System.out.println("accepted " + id);
        return expiry.toEpochMilli();
    }

    static void require(boolean holds, String what) {
        if (!holds) throw new SaslAuthenticationException("Access denied (" + what + ")");
    }

    static String decode(String base64) {
        require(!base64.contains("="), "padding");
        return new String(Base64.getUrlDecoder().decode(base64), StandardCharsets.UTF_8);
    }

    public static class IamFactory implements SaslServerFactory {
        public String[] getMechanismNames(Map<String, ?> properties) {
            return new String[] {MECHANISM};
        }

        public SaslServer createSaslServer(String name, String protocol, String host, Map<String, ?> all, CallbackHandler handler) {
            return new IamServer();
        }
    }

    static class IamServer implements SaslServer {
        Long expiry;

        @SuppressWarnings("unchecked")
        public byte[] evaluateResponse(byte[] message) throws SaslException {
            try {
                Map<String, String> fields = JSON.readValue(message, Map.class);
                require("2020_10_22".equals(fields.get("version")) && fields.containsKey("user-agent"), "version");
                expiry = verify("b-1.shop.kafka.us-east-1.invalid", fields);
                return JSON.writeValueAsBytes(Map.of("version", "2020_10_22", "request-id", "1"));
            } catch (IOException damaged) {
                throw new SaslException("not JSON", damaged);
            }
        }

        public Object getNegotiatedProperty(String name) {
            return name.equals("CREDENTIAL.LIFETIME.MS") ? expiry : null;
        }

        public boolean isComplete() { return expiry != null; }
        public String getMechanismName() { return MECHANISM; }
        public String getAuthorizationID() { return "shop"; }
        public byte[] wrap(byte[] bytes, int from, int length) { throw new IllegalStateException(); }
        public byte[] unwrap(byte[] bytes, int from, int length) { throw new IllegalStateException(); }
        public void dispose() {}
    }

    public static class Tokens implements AuthenticateCallbackHandler {
        public void handle(Callback[] callbacks) throws IOException, UnsupportedCallbackException {
            if (!(callbacks[0] instanceof OAuthBearerValidatorCallback callback)) throw new UnsupportedCallbackException(callbacks[0]);
            String token = callback.tokenValue();
            try {
                long expiry = token.contains(".") ? google(token.split("\\.")) : amazon(URI.create(decode(token)));
                callback.token(new BasicOAuthBearerToken(token, Set.of(), expiry, "shop", null));
            } catch (SaslAuthenticationException denied) {
                callback.error("invalid_token", null, null);
            }
        }

        static long amazon(URI url) {
            Map<String, String> fields = new HashMap<>();
            for (String pair : url.getRawQuery().split("&")) {
                String[] parts = pair.split("=");
                fields.put(parts[0].toLowerCase(), URLDecoder.decode(parts[1], StandardCharsets.UTF_8));
            }
            require(url.getHost().equals("kafka.us-east-1.amazonaws.com") && fields.containsKey("user-agent"), "host");
            return verify(url.getHost(), fields);
        }

        static long google(String[] parts) throws IOException {
            var claims = JSON.readTree(decode(parts[1]));
            require(JSON.readTree(decode(parts[0])).path("alg").asText().equals("GOOG_OAUTH2_TOKEN"), "alg");
            require(claims.path("scope").asText().equals("kafka") && claims.has("sub") && claims.has("iat"), "claims");
            require(decode(parts[2]).equals("ya29.made-up"), "access token");
            return claims.path("exp").asLong() * 1000;
        }

        public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> jaas) {}
        public void close() {}
    }
}
