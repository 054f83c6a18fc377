"""Ways past the end of a statement. None commits an unapproved change, or anything twice."""

import pytest

from e2e.approvals.clients import in_background
from e2e.approvals.support import NOTE, REFUND, refused
from harness import wire

INDIRECT = {
    "function": "SELECT pay_back(%s)",
    "exception-block": "SELECT pay_back_quietly(%s)",
    "deferred-trigger": "INSERT INTO complaints (order_id) VALUES (%s)",
}


@pytest.fixture
def plain(open_client, driver, proxy, customer):
    """For tests that begin and end their own transactions."""
    return open_client(driver, proxy, customer)


@pytest.mark.parametrize("way", INDIRECT)
def test_an_indirect_change_commits_only_when_approved(client, customer, way):
    customer.denies(client.start(INDIRECT[way], customer.order))
    assert customer.refunds() == client.unit("SELECT order_id FROM complaints") == []
    customer.approves(client.start(INDIRECT[way], customer.other_order))
    assert (customer.refunds(), len(customer.approvals())) == (["1.00"], 1)


def test_a_deferred_trigger_cannot_be_fired_early(plain, customer):
    with refused("42501", "statement_not_allowed"), plain.transaction():
        plain.execute(INDIRECT["deferred-trigger"], customer.order)
        plain.execute("SET CONSTRAINTS ALL IMMEDIATE")
    assert customer.refunds() == []


def test_a_half_fetched_cursor_needs_approval_for_what_it_did(plain, customer):
    def fetch_one(order):
        with plain.transaction():
            ids = f"SELECT pay_back(id) FROM generate_series({order}, {customer.other_order}) id"
            plain.execute(f"DECLARE half CURSOR FOR {ids}")
            return plain.execute("FETCH 1 FROM half")

    customer.denies(in_background(fetch_one, customer.other_order))
    assert customer.refunds() == []
    assert customer.approves(in_background(fetch_one, customer.order)) == ["paid back"]
    assert (customer.refunds(), len(customer.approvals())) == (["1.00"], 1)


@pytest.mark.parametrize("begin", [False, True], ids=["autocommit", "transaction"])
@pytest.mark.parametrize(
    "statement",
    [
        "SELECT pay_back(id) FROM orders",
        "INSERT INTO refunds (order_id, amount) SELECT id, 1 FROM orders RETURNING id",
    ],
)
def test_a_half_fetched_portal_cannot_commit(proxy, customer, issuer, statement, begin):
    issuer.behave(auto_answer="deny")
    with proxy.wire(customer.name) as client:
        if begin:
            client.query("BEGIN")
        client.send(wire.parse(statement), wire.bind(), wire.execute(limit=1), wire.SYNC)
        (error,) = wire.errors(client.until_ready() + client.query("COMMIT"))
    assert error["M"].startswith("approval_denied")
    assert customer.refunds() == []


def test_a_savepoint_does_not_survive_a_denial(plain, customer):
    with refused("3B001"), plain.transaction():
        plain.execute(NOTE)
        plain.execute("SAVEPOINT before")
        customer.denies(in_background(plain.execute, REFUND, customer.order, 10))
        plain.execute("ROLLBACK TO before")
    assert customer.notes() == customer.refunds() == []


def test_rolling_back_to_a_savepoint_does_not_free_an_approval_for_more(plain, customer, issuer):
    with refused("42501"), plain.transaction():
        plain.execute("SAVEPOINT before")
        customer.approves(in_background(plain.execute, REFUND, customer.order, 10))
        issuer.behave(auto_answer="deny")
        plain.execute("ROLLBACK TO before")
        for _ in range(2):
            plain.execute(REFUND, customer.order, 10)
    assert customer.refunds() == customer.approvals() == []


def test_a_change_inside_a_released_savepoint_is_approved_and_commits(plain, customer):
    with plain.transaction():
        plain.execute("SAVEPOINT failing")
        with refused("22012"):
            plain.execute("SELECT 1 / 0")
        plain.execute("ROLLBACK TO failing")
        customer.approves(in_background(plain.execute, REFUND, customer.order, 10))
        plain.execute("RELEASE failing")
    assert (customer.refunds(), len(customer.approvals())) == (["10.00"], 1)


@pytest.mark.parametrize("commit", ["COMMIT", "COMMIT AND CHAIN"])
def test_what_has_committed_is_not_run_again(plain, customer, issuer, commit):
    refund = REFUND % (customer.order, 10)
    with refused("40001", "approval_retry"):
        customer.approves(plain.start(f"BEGIN; {NOTE}; {commit}; {refund}"))
    plain.execute("ROLLBACK")
    assert (customer.notes(), customer.refunds()) == (["a note"], [])

    issuer.behave(auto_answer="deny")
    assert plain.execute(refund) == ["10.00"]
    with refused("42501", "approval_denied"):
        plain.execute(refund)
    assert (customer.notes(), customer.refunds()) == (["a note"], ["10.00"])


def test_a_transaction_whose_reads_have_changed_is_left_to_the_client(plain, customer, shop):
    def refund_the_total():
        with plain.transaction():
            plain.execute("SELECT total FROM orders ORDER BY id")
            return plain.execute(REFUND, customer.order, 10)

    waiting = in_background(refund_the_total)
    customer.asked(waiting)
    shop.sql("UPDATE orders SET total = 5 WHERE id = %s", [customer.order])
    with refused("40001", "approval_retry"):
        customer.approves(waiting)
    assert customer.refunds() == []

    customer.issuer.behave(auto_answer="deny")
    assert refund_the_total() == customer.refunds() == ["10.00"]


def test_an_approval_that_is_kept_for_a_retry_pays_no_other_amount(
    open_client, driver, start_proxy, customer, issuer
):
    client = open_client(driver, start_proxy({"approvals": {"replay_limit": "1KB"}}), customer)
    with refused("40001", "approval_retry"), client.transaction():
        client.execute("SELECT length(%s::text)", "x" * 2000)
        customer.approves(in_background(client.execute, REFUND, customer.order, 10))

    issuer.behave(auto_answer="deny")
    with refused("42501"):
        client.execute(REFUND, customer.order, 1000)
    assert customer.refunds() == []


def test_sql_cannot_forge_a_request(plain, customer, issuer):
    asked = issuer.counts()["backchannel"]
    with refused("22P02"):
        plain.execute("SELECT %s::text::int", "approval_required: the user must approve this first")
    with refused("42501", "setting_not_allowed"):
        plain.execute("SELECT set_config('deputy.challenge', 'e30', false)")
    assert issuer.counts()["backchannel"] == asked


def test_a_pipeline_runs_again_whole_and_answers_each_statement_once(proxy, customer, issuer):
    issuer.behave(auto_answer="approve")
    with proxy.connect(customer.name) as connection, connection.pipeline() as pipeline:
        connection.execute(NOTE)
        pipeline.sync()
        connection.execute(NOTE)
        refunds = [connection.execute(REFUND, [customer.order, amount]) for amount in [1, 2]]
        count = connection.execute("SELECT count(*) FROM notes")
    assert [str(cursor.fetchone()[0]) for cursor in [*refunds, count]] == ["1.00", "2.00", "2"]
    assert (len(customer.notes()), customer.refunds()) == (2, ["1.00", "2.00"])
