/** Stands for the application's store of its users' tokens. */
class Tokens {
  private static boolean gaveShort;

  /** The customer "expiring" is alice, whose first token soon expires. */
  static String fresh(String customer) {
    if (customer.equals("expiring")) {
      customer = gaveShort ? "alice" : "short";
      gaveShort = true;
    }
    return System.getenv("TOKEN_" + customer);
  }
}
