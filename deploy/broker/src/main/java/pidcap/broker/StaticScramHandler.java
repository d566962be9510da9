package pidcap.broker;

import java.security.NoSuchAlgorithmException;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.NameCallback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.scram.ScramCredential;
import org.apache.kafka.common.security.scram.ScramCredentialCallback;
import org.apache.kafka.common.security.scram.internals.ScramFormatter;
import org.apache.kafka.common.security.scram.internals.ScramMechanism;

/**
 * Checks SCRAM logins against the {@code user_NAME="PASSWORD"} options of a listener's JAAS entry.
 *
 * <p>Kafka's own handler reads the metadata log. Adding a user there takes a login, which neither
 * the controller at its start nor a log written without logins has. SASL/PLAIN is static too, but
 * would give the password and the packets to any local user who binds the port of a stopped broker.
 */
public final class StaticScramHandler implements AuthenticateCallbackHandler {
  private final Map<String, ScramCredential> credentials = new ConcurrentHashMap<>();
  private Map<String, ?> jaasOptions;
  private ScramMechanism mechanism;

  @Override
  public void configure(
      Map<String, ?> settings, String mechanismName, List<AppConfigurationEntry> jaasEntries) {
    jaasOptions = jaasEntries.get(0).getOptions();
    mechanism = ScramMechanism.forMechanismName(mechanismName);
  }

  @Override
  public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
    String userName = "";
    for (Callback callback : callbacks) {
      if (callback instanceof NameCallback name) {
        userName = name.getDefaultName();
      } else if (callback.getClass() == ScramCredentialCallback.class) {
        // The exact class: its subclass asks for a delegation token, and there are none.
        ((ScramCredentialCallback) callback)
            .scramCredential(credentials.computeIfAbsent(userName, this::deriveCredential));
      } else {
        throw new UnsupportedCallbackException(callback);
      }
    }
  }

  /** Returns null for an unknown user, which refuses the login. */
  private ScramCredential deriveCredential(String userName) {
    if (!(jaasOptions.get("user_" + userName) instanceof String password)) {
      return null;
    }
    try {
      return new ScramFormatter(mechanism).generateCredential(password, mechanism.minIterations());
    } catch (NoSuchAlgorithmException error) {
      throw new IllegalStateException("this Java runtime lacks " + mechanism, error);
    }
  }

  @Override
  public void close() {}
}
