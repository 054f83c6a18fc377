"""Each experiment yields rows of the report."""

import time
from functools import partial

from psycopg import connect

from harness import free_port, jose, wire
from harness.process import scratch

from . import interfaces
from .lab import A_DAY, ALICES_ITEMS, OTHER_USERS
from .measure import Pgbench, Row, checked, figure, interleave, memory, ratio, verdict

PICK = f"\\set id random(1, {ALICES_ITEMS})\n"
READ = PICK + checked("SELECT value AS result FROM items WHERE id = :id", ":id * 7")
WRITE = PICK + checked(
    "UPDATE items SET writes = writes + 1 WHERE id = :id RETURNING value AS result", ":id * 7"
)
READ_AFTER_SET_CONFIG = f"BEGIN;\nSELECT set_config('app.subject', 'alice', true);\n{READ}COMMIT;\n"
KB, MB = 1000, 1000**2


def point_read(lab, protocol, clients):
    pgbench = partial(Pgbench, lab.cluster, protocol=protocol, clients=clients)
    ours, pooled, set_config = interleave(
        lab.options,
        pgbench(lab.login(lab.protected), READ),
        pgbench(lab.pgbouncer(lab.plain, protocol), READ),
        pgbench(lab.pgbouncer(lab.with_setting_policy, protocol), READ_AFTER_SET_CONFIG),
    )
    work = f"Point read, {protocol}, {clients} {'client' if clients == 1 else 'clients'}"
    yield ratio(f"{work}, against PgBouncer", ours, pooled, 0.85, 1.0)
    yield ratio(f"{work}, against `set_config`", ours, set_config, 2.7, 3.5)


def many_users(lab):
    count = lab.scaled(OTHER_USERS)
    token = lab.token("alice")
    one_user = [(row, "alice", token) for row in range(1, count + 1)]
    proxy = partial(lab.proxy, lab.protected, limits={"clients_per_user": count})
    sides = [_connected(lab, proxy(), users) for users in (_users(lab), one_user)]
    work = f"Point read, {count:,} users against as many connections of one"
    yield ratio(work, *interleave(lab.options, *sides), 0.9, 1.0)


def many_tables(lab):
    count = lab.scaled(1000)
    db = lab.with_tables(count)
    sides = [Pgbench(lab.cluster, lab.login(each), READ) for each in (db, lab.protected)]
    work = f"Point read, {count:,} protected tables against one"
    yield ratio(work, *interleave(lab.options, *sides), 0.95, 1.0)


def write(lab):
    # Databases of its own, so that dead rows do not slow later reads.
    logins = lab.login(lab.protected_items()), lab.pgbouncer(lab.new_plain())
    sides = [Pgbench(lab.cluster, login, WRITE) for login in logins]
    yield ratio("Single-row write, against PgBouncer", *interleave(lab.options, *sides), 0.8, 0.95)


def scan(lab, work, query, by_hand=None):
    by_hand = f"{by_hand or query} WHERE owner_sub = 'alice'"
    expected = lab.scans.value(by_hand)
    sides, plans = [], []
    pooled = lab.pgbouncer(lab.scans, user="owner_filter")
    for login, sql in [(lab.login(lab.scans), query), (pooled, by_hand)]:
        sides.append(Pgbench(lab.cluster, login, checked(sql, expected), clients=1))
        with connect(**login) as connection:
            plan = connection.execute(f"EXPLAIN (COSTS OFF) {sql}")
            plans.append("\n".join([sql, *(line for (line,) in plan)]))
    lab.notes.append(f"\n{work}:\n\n```\n{plans[0]}\n\n{plans[1]}\n```")
    yield ratio(f"{work}, against a literal filter", *interleave(lab.options, *sides), 0.95, 1.0)


def stream(lab):
    query = "SELECT * FROM items WHERE owner_sub = 'alice'"
    logins = lab.login(lab.protected), lab.pgbouncer(lab.plain, "simple")
    sides = [lab.load(login, "stream", query, ALICES_ITEMS) for login in logins]
    work = f"Streaming {ALICES_ITEMS:,} rows, against PgBouncer"
    yield ratio(work, *interleave(lab.options, *sides), 0.95, 1.2)


def log_in(lab):
    logins = lab.login(lab.protected), lab.plain.params("scram") | {"password": "scram"}
    sides = [Pgbench(lab.cluster, login, READ, 1, "simple", ["--connect"]) for login in logins]
    work = "Connect and run one query, against direct SCRAM"
    yield ratio(work, *interleave(lab.options, *sides), 3, 10)


def unconfined(lab):
    sides = [Pgbench(lab.cluster, db.params("app"), READ) for db in (lab.trusting(), lab.plain)]
    work = "A role that is not confined, with the library against without"
    yield ratio(work, *interleave(lab.options, *sides), 0.99, 1.0)


def signed_proofs(lab):
    key, key_file = jose.Key(), scratch("attach") / "key.pem"
    key_file.write_text(key.pem)
    claims = {"iss": lab.issuer.url, "scope": "read", "exp": time.time() + A_DAY}
    token = jose.token(lab.issuer.key, key, **claims)
    signed, direct, pooled = interleave(
        lab.options,
        Pgbench(lab.cluster, lab.login(lab.protected, {"proof": "every-transaction"}), READ),
        lab.load(lab.protected.params("agent"), "attach", key_file, token),
        Pgbench(lab.cluster, lab.pgbouncer(lab.plain), READ),
    )
    yield ratio('Point read, `proof = "every-transaction"`, against PgBouncer', signed, pooled)
    yield ratio("Point read, direct `attach` in one pipeline, against PgBouncer", direct, pooled)


def tls(lab):
    cert, key = lab.authority.issue()
    files = {"client_tls_cert_file": cert, "client_tls_key_file": key}
    logins = [
        lab.login(lab.protected, tls={"cert": cert, "key": key}),
        lab.pgbouncer(lab.plain, client_tls_sslmode="require", **files),
    ]
    verified = {"sslmode": "verify-full", "sslrootcert": lab.authority.ca_file}
    sides = [Pgbench(lab.cluster, login | verified, READ) for login in logins]
    yield ratio("Point read, clients on TLS, against PgBouncer", *interleave(lab.options, *sides))


def latency(lab):
    logins = lab.login(lab.protected), lab.pgbouncer(lab.plain)
    sides = [Pgbench(lab.cluster, login, READ).p99_milliseconds for login in logins]
    work = "p99 latency of a point read, against PgBouncer (lower is better)"
    yield ratio(work, *interleave(lab.options, *sides), unit=" ms")


def approval(lab):
    db, port = lab.protected_items(), free_port()
    db.sql("SELECT deputy.require_approval('write')")
    client = {"client_id": "pinged", "client_secret": "secret"}
    endpoint = f"http://127.0.0.1:{port}/ciba"
    lab.issuer.add_client(**client, delivery="ping", notification_endpoint=endpoint)
    lab.issuer.behave(auto_answer="approve")
    gated = lab.login(
        db,
        client | {"scopes": ["read"], "may_request": ["write"]},
        issuer={"ciba_mode": "ping"},
        callback={"listen": f"127.0.0.1:{port}"},
        approvals={"max_per_hour": 1_000_000},
    )
    logins = gated, lab.login(lab.protected_items())
    sides = [Pgbench(lab.cluster, login, WRITE, clients=1).milliseconds for login in logins]
    approved, plain = interleave(lab.options, *sides)
    added = [a - b for a, b in zip(approved, plain, strict=True)]
    result = f"adds {figure(added, ' ms')} ({min(added):.2f} to {max(added):.2f})"
    work = "A write that is approved at once (ping), against one that needs no approval"
    yield Row(work, figure(approved, " ms"), figure(plain, " ms"), result)


def distinct_tokens(lab):
    count, db = lab.scaled(1_000_000), lab.protected_items()
    proxy = lab.proxy(db)
    issuer = lab.issuer.url, lab.issuer.dir / "key.pem"
    strangers = lab.load(proxy.params(), "strangers", *issuer, "bot-secret")
    backends = "SELECT pid FROM pg_stat_activity WHERE usename = 'agent' AND datname = %s"
    sizes = {"the proxy": [], "the largest backend": []}
    for _ in range(4):
        strangers(count // 4)
        sizes["the proxy"].append(memory(proxy.pid))
        private = [memory(pid, "RssAnon") for (pid,) in db.sql(backends, [db.name])]
        sizes["the largest backend"].append(max(private))
    for process, (*_, half, _, end) in sizes.items():
        yield Row(
            f"Memory of {process} after each quarter of {count:,} users' tokens",
            ", ".join(f"{size / MB:.1f}" for size in sizes[process]) + " MB",
            result=f"{end / half:.2f}x in the second half",
            must=f"flat, within 1.05x: {verdict(end <= 1.05 * half)}",
        )


def idle_clients(lab):
    proxy, users = lab.proxy(lab.protected), _users(lab)
    with proxy.connect() as first:
        first.execute("SELECT count(*) FROM items")
    before = memory(proxy.pid)
    _connected(lab, proxy, users)(1)
    each = (memory(proxy.pid) - before) / len(users)
    work = f"Memory for each of {len(users):,} idle clients, each another user"
    yield Row(work, f"{each / KB:.1f} KB", must=f"16 KB: {verdict(each <= 16 * KB)}")


def slow_reader(lab):
    count, row_size, bytes_a_second = lab.scaled(10_000), 100 * KB, 50 * MB
    proxy, received = lab.proxy(lab.protected), 0
    with proxy.wire() as client:
        client.send(wire.query(f"SELECT repeat('x', {row_size}) FROM generate_series(1, {count})"))
        start = time.monotonic()
        while (message := client.read()).tag != b"Z":
            assert message.tag != b"E", message.fields
            received += len(message.row[0]) if message.tag == b"D" else 0
            time.sleep(max(0, start + received / bytes_a_second - time.monotonic()))
    assert received == count * row_size
    peak = memory(proxy.pid, "VmHWM")
    work = f"Peak memory while a client reads {received / MB:,.0f} MB at 50 MB/s"
    yield Row(work, f"{peak / MB:.1f} MB", must=f"50 MB: {verdict(peak < 50 * MB)}")


def _users(lab):
    rows = range(ALICES_ITEMS + 1, ALICES_ITEMS + 1 + min(OTHER_USERS, lab.scaled(OTHER_USERS)))
    return [(row, f"user-{row}", lab.token(f"user-{row}")) for row in rows]


def _connected(lab, proxy, users):
    """A load that reads one row for each of `users`, over a connection of its own."""
    logins = proxy.dir / "logins"
    lines = [f"{row} {owner} {proxy.password(token=token)}\n" for row, owner, token in users]
    logins.write_text("".join(lines))
    return lab.load(proxy.params(), "users", logins)


JOIN = "SELECT sum(quantity) AS result FROM lines JOIN orders ON id = order_id"

EXPERIMENTS = {
    **{
        f"read-{protocol}-{clients}": partial(point_read, protocol=protocol, clients=clients)
        for protocol in ["prepared", "simple"]
        for clients in [1, 8, 64]
    },
    "users": many_users,
    "tables": many_tables,
    "write": write,
    "scan-index": partial(
        scan, work="Index scan", query="SELECT sum(amount) AS result FROM orders"
    ),
    "scan-join": partial(scan, work="Join through `parent`", query=JOIN),
    "scan-child": partial(
        scan,
        work="The child alone",
        query="SELECT sum(quantity) AS result FROM lines",
        by_hand=JOIN,
    ),
    "scan-parallel": partial(
        scan, work="Parallel scan", query="SELECT sum(amount) AS result FROM events"
    ),
    "stream": stream,
    "login": log_in,
    "unconfined": unconfined,
    "proofs": signed_proofs,
    "tls": tls,
    "p99": latency,
    "approval": approval,
    "mcp": interfaces.mcp_query,
    "growth": interfaces.growth,
    "memory-idle": idle_clients,
    "memory-stream": slow_reader,
    "memory-tokens": distinct_tokens,
}
