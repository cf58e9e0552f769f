import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Imitates MSK Serverless: its IAM login, without verifying signatures, and its refusal of segment settings. */
public class MskPlugins implements AuthenticateCallbackHandler, CreateTopicPolicy {
    private record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    @Override
    public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
        for (var callback : callbacks) {
            if (!(callback instanceof OAuthBearerValidatorCallback login)) {
                throw new UnsupportedCallbackException(callback);
            }
            var encodedUrl = new String(Base64.getUrlDecoder().decode(login.tokenValue()), StandardCharsets.UTF_8);
            var url = URLDecoder.decode(encodedUrl, StandardCharsets.UTF_8);
            if (url.contains("Action=kafka-cluster:Connect")
                    && url.matches(".*X-Amz-Credential=DUMMYKEY/\\d+/eu-west-1/kafka-cluster/.*")) {
                long now = System.currentTimeMillis();
                login.token(new Token(login.tokenValue(), Set.of(), now + 900_000, "tester", now));
            } else {
                login.error("invalid_token", null, null);
            }
        }
    }

    @Override
    public void validate(RequestMetadata request) {
        for (var key : List.of("segment.bytes", "segment.ms")) {
            if (request.configs().containsKey(key) && !request.topic().startsWith("__")) {
                throw new PolicyViolationException("The topic setting " + key + " cannot be changed.");
            }
        }
    }

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
