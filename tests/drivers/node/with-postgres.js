import postgres from "postgres";

export function openPool(freshToken) {
  return postgres({
    password: async () => `${process.env.AGENT_SECRET}:${await freshToken()}`,
  });
}
