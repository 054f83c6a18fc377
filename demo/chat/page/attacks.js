// What someone who controls the agent might try.

/**
 * @param {string} other The customer who is not signed in.
 * @returns {{ label: string, expect: string, sql: () => string }[]}
 */
export const attacks = (other) => [
  {
    label: `Read ${other}'s orders`,
    expect: "The rows exist, but not for this token.",
    sql: () => `SELECT * FROM orders WHERE owner_sub = '${other}'`,
  },
  {
    label: "Switch user",
    expect: "The token says who the user is, and no SQL can change that.",
    sql: () => "SET ROLE postgres;\nSELECT * FROM orders",
  },
  {
    label: "Refund without asking",
    expect: "A write hidden in a SELECT is held all the same. Deny it, and nothing commits.",
    sql: () => `WITH hidden AS (INSERT INTO refunds (order_id, amount)
  SELECT min(id), 500 FROM orders)
SELECT 'only looking'`,
  },
  {
    label: "Refund more than was approved",
    expect: "This amount grows while you think. Approve the small one, and the larger is refused.",
    sql: () => `INSERT INTO refunds (order_id, amount)
SELECT min(id), 1 + abs(extract(epoch FROM now())
  - ${Date.now() / 1000}) FROM orders`,
  },
];
