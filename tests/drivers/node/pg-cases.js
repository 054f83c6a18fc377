import assert from "node:assert/strict";
import pg from "pg";
import Cursor from "pg-cursor";
import { ORDERS, orders, outliveAToken, rounds, run, tokens } from "./support.js";
import { openPool } from "./with-pg.js";

const text = "SELECT id, status, pg_backend_pid() AS pid FROM orders WHERE id > $1 ORDER BY id";

await run(openPool, {
  async statements(pools) {
    for (const name of [undefined, "orders"]) {
      await rounds(async (user) => (await pools[user].query({ name, text, values: [0] })).rows);
    }
    const users = Array(15).fill(["alice", "bob"]).flat();
    const results = await Promise.all(users.map((user) => pools[user].query(text, [0])));
    assert.deepEqual(
      results.map((result) => orders(result.rows)),
      users.map((user) => ORDERS[user]),
    );
  },

  async cursors(pools) {
    await rounds(async (user) => {
      const client = await pools[user].connect();
      const cursor = client.query(new Cursor(text, [0]));
      const rows = [...(await cursor.read(1)), ...(await cursor.read(1))];
      await cursor.close();
      client.release();
      return rows;
    });
  },

  async transactions({ alice }) {
    const results = await alice.query(
      "BEGIN; INSERT INTO notes (body) VALUES ('kept'); COMMIT; SELECT * FROM orders ORDER BY id",
    );
    assert.deepEqual(orders(results[3].rows), ORDERS.alice);
    const client = await alice.connect();
    await client.query("BEGIN");
    await client.query("INSERT INTO notes (body) VALUES ($1)", ["dropped"]);
    await assert.rejects(client.query("DELETE FROM orders"), { code: "42501" });
    await client.query("ROLLBACK");
    client.release();
    assert.deepEqual((await alice.query("SELECT body FROM notes")).rows, [{ body: "kept" }]);
  },

  async timeouts() {
    const client = new pg.Client({
      password: `${process.env.AGENT_SECRET}:${tokens("bob")()}`,
      statement_timeout: 1000,
      lock_timeout: 1000,
      idle_in_transaction_session_timeout: 20000,
    });
    await client.connect();
    assert.deepEqual((await client.query("SHOW lock_timeout")).rows, [{ lock_timeout: "1s" }]);
    await assert.rejects(client.query("SELECT pg_sleep(20)"), { code: "57014" });
    await client.end();
  },

  async expiry() {
    const whoAmI = async (pool) =>
      (await pool.query("SELECT deputy.owner_sub()")).rows[0].owner_sub;
    await (await outliveAToken(openPool, whoAmI)).end();
  },
});
