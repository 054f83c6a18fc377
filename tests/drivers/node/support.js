import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";

export const ORDERS = { alice: ["1 paid", "2 shipped"], bob: ["3 paid"] };

const EXPIRED = { code: "28000", message: /^token_expired/ };

export const tokens = (user) => () => process.env[`TOKEN_${user}`];

export const orders = (rows) => rows.map((row) => `${row.id} ${row.status}`);

/** Reads each user's orders in turn, until each has been served by both backends. */
export async function rounds(read) {
  const backends = { alice: new Set(), bob: new Set() };
  for (let round = 0; round < 12 || backends.alice.size < 2 || backends.bob.size < 2; round++) {
    assert(round < 1000, "a user never changed backend");
    for (const user of ["alice", "bob"]) {
      const rows = await read(user);
      assert.deepEqual(orders(rows), ORDERS[user]);
      backends[user].add(rows[0].pid);
    }
  }
}

/** Uses a pool until its first token has expired, and then once more. Returns the pool. */
export async function outliveAToken(openPool, whoAmI, error = EXPIRED) {
  let given = 0;
  const pool = openPool(() => tokens(given++ ? "alice" : "short")());
  await assert.rejects(async () => {
    while (given < 2) {
      assert.equal(await whoAmI(pool), "alice");
      await setTimeout(200);
    }
  }, error);
  assert.equal(await whoAmI(pool), "alice");
  assert.equal(given, 2);
  return pool;
}

/** Runs the case that the command line names, with a pool for each user. */
export async function run(openPool, cases) {
  const pools = { alice: openPool(tokens("alice")), bob: openPool(tokens("bob")) };
  await cases[process.argv[2]](pools);
  await Promise.all([pools.alice.end(), pools.bob.end()]);
}
