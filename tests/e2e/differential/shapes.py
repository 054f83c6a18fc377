"""Conversations that real drivers hold, and ones that other poolers have got wrong."""

from harness.wire import FLUSH, SYNC, bind, close, describe, execute, parse, query

ALL = "SELECT * FROM notes ORDER BY id"
ADD = "INSERT INTO notes (id) VALUES ($1)"


def run(sql, *values):
    return [parse(sql), bind(values), describe(), execute()]


def use(name, *values):
    return [bind(values, name), execute()]


SHAPES = {
    "parse, describe, flush and wait": [
        [parse(ALL, "a"), describe("S", "a"), FLUSH],
        [*use("a"), SYNC],
        [parse(ADD), describe("S"), FLUSH],
        [*use("", 6), SYNC],
    ],
    "a row limit and flush, with no begin and no sync": [
        [parse(ALL), bind(portal="p"), describe("P", "p"), FLUSH],
        [execute("p", 2), FLUSH],
        [execute("p", 2), FLUSH],
        [close("P", "p"), SYNC],
    ],
    "begin and the first query under one sync": [
        [*run("BEGIN ISOLATION LEVEL SERIALIZABLE"), *run("SHOW transaction_isolation"), SYNC],
        [parse("COMMIT", "S_1"), *use("S_1"), SYNC],
        [*run("BEGIN"), *run(ADD, 6), SYNC],
        [*use("S_1"), SYNC],
    ],
    "a query inside an unsynced run": [
        [*run("BEGIN"), query("SAVEPOINT auto"), *run(ADD, 1), SYNC],
        [query("ROLLBACK TO auto"), *run(ADD, 6), query("COMMIT"), *run(ALL), SYNC],
        [*run(ADD, 7), query(ALL), *run(ADD, 7), query(ALL), SYNC],
    ],
    "commit in mid-pipeline": [
        [*run("BEGIN"), *run(ADD, 6), *run("COMMIT"), *run(ALL), *run(ADD, 6), SYNC],
    ],
    "commit in mid-string": [[query(f"BEGIN; DELETE FROM notes WHERE id = 1; COMMIT; {ALL}")]],
    "several syncs in flight": [
        [message for id in [6, 1, 7] for message in [*run(ADD, id), SYNC, *run(ALL), SYNC]],
    ],
    "a batch under one sync": [
        [parse(ADD, "a"), *(message for id in range(6, 5000) for message in use("a", id)), SYNC],
        [*(message for id in range(5100, 4900, -1) for message in use("a", id)), SYNC],
    ],
    "the unnamed statement across a sync": [
        [parse(ALL), SYNC],
        [describe("S"), SYNC],
        [*use(""), SYNC],
        [query("SELECT 1")],
        [*use(""), SYNC],
    ],
    "portals across syncs": [
        [query("BEGIN")],
        [parse(ALL, "a"), bind([], "a", "p"), bind([], "a", "q"), execute("p", 2), SYNC],
        [execute("q", 1), close("S", "a"), execute("p", 2), SYNC],
        [query("COMMIT")],
        [execute("p"), SYNC],
    ],
    "declare by the extended protocol": [
        [*run("BEGIN"), *run(f"DECLARE p CURSOR FOR {ALL}"), SYNC],
        [describe("P", "p"), SYNC],
        [query("FETCH 2 FROM p; MOVE 1 IN p; FETCH ALL FROM p; COMMIT")],
    ],
    "empty statements, a lone sync, a flush after the last sync": [
        [query("")],
        [query(";")],
        [SYNC],
        [*run(""), SYNC, FLUSH],
        [FLUSH],
        [SYNC, SYNC],
    ],
    "no ready for query before the client's sync": [
        [*use("absent"), FLUSH],
        [*run(ALL), query(ALL), FLUSH],
        [SYNC],
        [parse(ALL, "a"), parse(ADD, "a"), FLUSH],
        [*use("a"), SYNC],
        [*use("a"), SYNC],
    ],
    "an aborted transaction stays with its client": [
        [query("BEGIN; SELECT 1 / 0")],
        [*run(ALL), SYNC],
        [query("COMMIT")],
    ],
    "a pipeline larger than every buffer": [
        [*(message for _ in range(300) for message in run("SELECT $1::text", "x" * 50000)), SYNC],
    ],
    "a search path of the client's own": [
        [query("SET search_path = nowhere")],
        [*run(ALL), SYNC],
        [*run("SELECT count(*) FROM public.notes"), SYNC],
    ],
    "resets": [
        [parse(ALL, "a"), parse(ALL, "b"), SYNC, query("SET timezone = 'Asia/Tokyo'")],
        [query("SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL")],
        [query("DEALLOCATE a"), *use("b"), SYNC, *use("a"), SYNC],
        [query("SET timezone = 'Asia/Tokyo'"), query("DISCARD ALL"), *use("b"), SYNC],
    ],
    "an error at commit": [
        [*run("BEGIN"), *run("UPDATE notes SET rank = 1"), SYNC],
        [*run("COMMIT"), *run(ALL), SYNC],
        [*run("UPDATE notes SET rank = 1"), SYNC],
    ],
}
