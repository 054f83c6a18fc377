import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import postgres3 from "postgres3";
import { ORDERS, orders, outliveAToken, rounds, run } from "./support.js";
import { openPool } from "./with-postgres.js";

const openPool3 = (token) =>
  postgres3({ password: () => `${process.env.AGENT_SECRET}:${token()}` });
const isVersion3 = process.argv[3] === "3";
const open = isVersion3 ? openPool3 : openPool;

const read = (sql) =>
  sql`SELECT id, status, pg_backend_pid() AS pid FROM orders WHERE id > ${0} ORDER BY id`;

await run(open, {
  async statements(pools) {
    await rounds((user) => read(pools[user]));
    const users = Array(100).fill(["alice", "bob"]).flat();
    const results = await Promise.all(users.map((user) => read(pools[user])));
    assert.deepEqual(
      results.map(orders),
      users.map((user) => ORDERS[user]),
    );
  },

  // Version 4 asks about an unknown type on a second connection, while the first one waits.
  async types({ alice, bob }) {
    const statuses = (sql) =>
      sql`SELECT array_agg(status) AS found FROM orders WHERE status = ANY(${["paid"]})`;
    for (const [{ found }] of await Promise.all([statuses(alice), statuses(bob)])) {
      assert.deepEqual(found, ["paid"]);
    }
  },

  async cursors(pools) {
    await rounds(async (user) => {
      const rows = [];
      for await (const [row] of read(pools[user]).cursor(1)) rows.push(row);
      return rows;
    });
    const copy = await pools.bob`COPY (SELECT id FROM orders) TO STDOUT`.readable();
    assert.equal(await text(copy), "3\n");
  },

  async transactions({ alice }) {
    await alice.begin(async (sql) => {
      await sql`INSERT INTO notes ${sql([{ body: "a" }, { body: "b" }])}`;
      const refused = sql.savepoint((sql) => sql`INSERT INTO notes (body) VALUES (${""})`);
      await assert.rejects(refused, { code: "23514" });
    });
    assert.deepEqual((await alice`SELECT body FROM notes ORDER BY 1`.values()).flat(), ["a", "b"]);
  },

  // After any server's fatal error, version 3 hides its text and never ends without a timeout.
  async expiry() {
    const whoAmI = async (sql) => (await sql`SELECT deputy.owner_sub()`)[0].owner_sub;
    const error = isVersion3 ? { code: "CONNECTION_CLOSED" } : undefined;
    await (await outliveAToken(open, whoAmI, error)).end({ timeout: 0 });
  },
});
