import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintWriter;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Types;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import org.postgresql.PGConnection;

/**
 * Usage: Bridge PORT. Each socket drives one pgjdbc connection, so that one JVM serves many tests.
 *
 * <p>A command is a line of words between tabs. Its answer is any number of "row" and "notice"
 * lines, and then "ok" or "error".
 */
public class Bridge {
  private final ExecutorService worker = Executors.newSingleThreadExecutor();
  private final PrintWriter out;
  private volatile Connection connection;

  public static void main(String[] args) throws IOException {
    var loopback = InetAddress.getByName("127.0.0.1");
    try (var server = new ServerSocket(Integer.parseInt(args[0]), 500, loopback)) {
      while (true) {
        var socket = server.accept();
        new Thread(() -> serve(socket)).start();
      }
    }
  }

  private Bridge(Socket socket) throws IOException {
    socket.setTcpNoDelay(true);
    out = new PrintWriter(socket.getOutputStream(), false, UTF_8);
  }

  private static void serve(Socket socket) {
    try (socket) {
      new Bridge(socket).obey(new BufferedReader(new InputStreamReader(socket.getInputStream())));
    } catch (IOException | SQLException error) {
      error.printStackTrace();
    }
  }

  private void obey(BufferedReader commands) throws IOException, SQLException {
    try {
      for (String line; (line = commands.readLine()) != null; ) {
        var words = line.split("\t");
        if (words[0].equals("cancel")) {
          connection.unwrap(PGConnection.class).cancelQuery();
        } else {
          worker.execute(() -> answer(words));
        }
      }
    } finally {
      worker.shutdown();
      if (connection != null) {
        connection.abort(Runnable::run);
      }
    }
  }

  private void answer(String[] words) {
    try {
      switch (words[0]) {
        case "connect" -> connection = DriverManager.getConnection(words[1], words[2], words[3]);
        case "begin" -> connection.setAutoCommit(false);
        case "execute" -> execute(words);
        case "commit" -> commit();
        default -> throw new SQLException("no such command");
      }
      out.println("ok");
    } catch (SQLException error) {
      out.println("error\t" + error.getSQLState() + "\t" + oneLine(error));
    }
    out.flush();
  }

  private void execute(String[] words) throws SQLException {
    try (var statement = connection.prepareStatement(words[1])) {
      for (int i = 2; i < words.length; i++) {
        statement.setObject(i - 1, words[i], Types.OTHER);
      }
      statement.execute();
      report(statement);
    }
  }

  private void report(Statement statement) throws SQLException {
    for (var notice = statement.getWarnings(); notice != null; notice = notice.getNextWarning()) {
      out.println("notice\t" + oneLine(notice));
    }
    for (var rows = statement.getResultSet(); rows != null && rows.next(); ) {
      out.println("row\t" + rows.getString(1));
    }
  }

  private void commit() throws SQLException {
    try {
      connection.commit();
    } finally {
      connection.setAutoCommit(true);
    }
  }

  private static String oneLine(SQLException error) {
    return error.getMessage().replaceFirst("^ERROR: ", "").replace('\n', ' ');
  }
}
