import pg from "pg";

export function openPool(freshToken) {
  // Beside a connectionString, pg would ignore this function.
  const pool = new pg.Pool({
    password: async () => `${process.env.AGENT_SECRET}:${await freshToken()}`,
  });
  pool.on("error", (error) => console.error(error.message));
  return pool;
}
