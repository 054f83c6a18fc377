import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.Properties;
import org.postgresql.plugin.AuthenticationPlugin;
import org.postgresql.plugin.AuthenticationRequestType;

public class DeputyLogin implements AuthenticationPlugin {
  private final String customer;

  public DeputyLogin(Properties properties) {
    customer = properties.getProperty("customer");
  }

  @Override
  public char[] getPassword(AuthenticationRequestType type) {
    return (System.getenv("AGENT_SECRET") + ":" + Tokens.fresh(customer)).toCharArray();
  }

  // A pool takes the same properties.
  public static Connection connect(String url, String customer) throws SQLException {
    var properties = new Properties();
    properties.setProperty("user", "support-bot");
    properties.setProperty("authenticationPluginClassName", DeputyLogin.class.getName());
    properties.setProperty("customer", customer);
    return DriverManager.getConnection(url, properties);
  }
}
