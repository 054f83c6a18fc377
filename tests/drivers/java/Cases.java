import java.sql.BatchUpdateException;
import java.sql.Connection;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;

/** Usage: Cases URL CASE. */
public class Cases {
  static final String ORDERS_SQL =
      "SELECT id, status, pg_backend_pid() AS pid FROM orders WHERE id > ? ORDER BY id";
  static final Map<String, List<String>> ORDERS =
      Map.of("alice", List.of("1 paid", "2 shipped"), "bob", List.of("3 paid"));

  static String url;

  public static void main(String[] args) throws Exception {
    url = args[0];
    Cases.class.getDeclaredMethod(args[1]).invoke(null);
  }

  static void statements() throws SQLException {
    rounds(true, 0);
    rounds(false, 0);
  }

  static void fetchSize() throws SQLException {
    rounds(false, 1);
  }

  static void batches() throws SQLException {
    try (var alice = DeputyLogin.connect(url, "alice");
        var insert =
            alice.prepareStatement(
                "INSERT INTO notes (body) VALUES (?)", Statement.RETURN_GENERATED_KEYS)) {
      for (int i = 0; i < 1000; i++) {
        insert.setString(1, "note " + i);
        insert.addBatch();
      }
      equal(1000, insert.executeBatch().length);
      equal(1000, column(insert.getGeneratedKeys(), "id").size());
      alice.setAutoCommit(false);
      for (var body : List.of("undone", "", "skipped")) {
        insert.setString(1, body);
        insert.addBatch();
      }
      equal(BatchUpdateException.class, fails("23514", insert::executeBatch).getClass());
      alice.rollback();
      equal(List.of("1000"), query(alice, "SELECT count(*) FROM notes"));
    }
  }

  static void autosave() throws SQLException {
    for (var cleanup : List.of("false", "true")) {
      var options = "&autosave=always&cleanupSavepoints=" + cleanup;
      try (var bob = DeputyLogin.connect(url + options, "bob")) {
        bob.setAutoCommit(false);
        query(bob, "INSERT INTO notes (body) VALUES ('before') RETURNING id");
        fails("23514", () -> query(bob, "INSERT INTO notes (body) VALUES ('') RETURNING id"));
        query(bob, "INSERT INTO notes (body) VALUES ('after') RETURNING id");
        bob.commit();
        equal(List.of("before", "after"), query(bob, "SELECT body FROM notes ORDER BY id"));
        query(bob, "DELETE FROM notes RETURNING id");
        bob.commit();
      }
    }
  }

  static void metadata() throws SQLException {
    try (var bob = DeputyLogin.connect(url, "bob")) {
      var data = bob.getMetaData();
      equal(
          List.of("notes", "order_items", "orders", "products", "refunds"),
          column(data.getTables(null, "public", "%", new String[] {"TABLE"}), "TABLE_NAME"));
      equal(
          List.of("id", "owner_sub", "status", "total", "placed_at"),
          column(data.getColumns(null, "public", "orders", "%"), "COLUMN_NAME"));
      equal(List.of("id"), column(data.getPrimaryKeys(null, "public", "orders"), "COLUMN_NAME"));
      equal(
          List.of("orders", "products"),
          column(data.getImportedKeys(null, "public", "order_items"), "PKTABLE_NAME"));
      equal(
          List.of("orders_pkey", "orders_owner_sub_idx"),
          column(data.getIndexInfo(null, "public", "orders", false, true), "INDEX_NAME"));
      equal(true, column(data.getTypeInfo(), "TYPE_NAME").contains("order_status"));
      equal(true, column(data.getSchemas(), "TABLE_SCHEM").contains("public"));
      equal(true, column(data.getCatalogs(), "TABLE_CAT").contains(bob.getCatalog()));
      equal(List.of("nonce"), column(data.getFunctions(null, "deputy", "nonce"), "FUNCTION_NAME"));
      equal(32, data.getMaxColumnsInIndex());
      equal(Connection.TRANSACTION_READ_COMMITTED, data.getDefaultTransactionIsolation());
      equal(true, data.getSQLKeywords().contains("vacuum"));
      var columns = bob.prepareStatement(ORDERS_SQL).getMetaData();
      equal("order_status", columns.getColumnTypeName(2));
      equal(true, columns.isAutoIncrement(1));
    }
  }

  static void session() throws SQLException {
    try (var alice = DeputyLogin.connect(url, "alice");
        var bob = DeputyLogin.connect(url, "bob")) {
      alice.setTransactionIsolation(Connection.TRANSACTION_SERIALIZABLE);
      alice.setClientInfo("ApplicationName", "refund desk");
      alice.setSchema("pg_catalog");
      for (int i = 0; i < 12; i++) {
        equal(Connection.TRANSACTION_SERIALIZABLE, alice.getTransactionIsolation());
        equal(Connection.TRANSACTION_READ_COMMITTED, bob.getTransactionIsolation());
        equal(List.of("pg_catalog", "public"), List.of(alice.getSchema(), bob.getSchema()));
        equal("refund desk", alice.getClientInfo("ApplicationName"));
        equal(true, alice.isValid(30));
      }
      var slow = bob.createStatement();
      slow.setQueryTimeout(1);
      fails("57014", () -> slow.execute("SELECT pg_sleep(20)"));
      bob.setReadOnly(true);
      bob.setAutoCommit(false);
      fails("25006", () -> query(bob, "INSERT INTO notes (body) VALUES ('no') RETURNING id"));
    }
  }

  static void expiry() {
    fails(
        "28000",
        () -> {
          try (var first = DeputyLogin.connect(url, "expiring")) {
            while (true) {
              query(first, "SELECT pg_sleep(0.1)");
            }
          }
        });
    try (var second = DeputyLogin.connect(url, "expiring")) {
      equal(List.of("alice"), query(second, "SELECT deputy.owner_sub()"));
    } catch (SQLException error) {
      throw new AssertionError(error);
    }
  }

  /** Reads each user's orders in turn, until each has been served by both backends. */
  static void rounds(boolean autoCommit, int fetchSize) throws SQLException {
    try (var alice = DeputyLogin.connect(url, "alice");
        var bob = DeputyLogin.connect(url, "bob")) {
      var backends = new HashSet<String>();
      for (int round = 0; round < 24 || backends.size() < 4; round++) {
        equal(true, round < 2000);
        var user = round % 2 == 0 ? "alice" : "bob";
        var connection = round % 2 == 0 ? alice : bob;
        connection.setAutoCommit(autoCommit);
        try (var statement = connection.prepareStatement(ORDERS_SQL)) {
          statement.setLong(1, 0);
          statement.setFetchSize(fetchSize);
          var orders = new ArrayList<String>();
          for (var rows = statement.executeQuery(); rows.next(); ) {
            orders.add(rows.getLong("id") + " " + rows.getString("status"));
            backends.add(user + rows.getInt("pid"));
          }
          equal(ORDERS.get(user), orders);
        }
        if (!autoCommit) {
          connection.commit();
        }
      }
    }
  }

  static List<String> query(Connection connection, String sql) throws SQLException {
    var rows = connection.createStatement().executeQuery(sql);
    return column(rows, rows.getMetaData().getColumnLabel(1));
  }

  static List<String> column(ResultSet rows, String name) throws SQLException {
    var values = new ArrayList<String>();
    while (rows.next()) {
      values.add(rows.getString(name));
    }
    return values;
  }

  interface Action {
    void run() throws SQLException;
  }

  static SQLException fails(String sqlState, Action action) {
    try {
      action.run();
    } catch (SQLException error) {
      if (!sqlState.equals(error.getSQLState())) {
        throw new AssertionError("expected " + sqlState, error);
      }
      return error;
    }
    throw new AssertionError("expected " + sqlState + ", but it succeeded");
  }

  static void equal(Object expected, Object actual) {
    if (!expected.equals(actual)) {
      throw new AssertionError("expected " + expected + ", but got " + actual);
    }
  }
}
