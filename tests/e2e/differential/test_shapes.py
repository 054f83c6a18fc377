import pytest

from e2e.differential.shapes import SHAPES, use
from harness import wire


@pytest.mark.parametrize("shape", SHAPES)
def test_the_proxy_answers_as_postgres_does(twins, shape):
    twins.compare(SHAPES[shape])


def test_a_statement_is_not_read_again_in_another_encoding(twins):
    with twins.proxy.wire("alice") as client:
        client.send(wire.parse("SELECT length('é')", "a"), wire.SYNC)
        client.until_ready()
        client.query("SET client_encoding = 'LATIN1'")
        twins.switch_backend()
        client.send(*use("a"), wire.SYNC)
        replies = client.until_ready()
    # On 0A000 drivers prepare the statement again.
    assert (wire.rows(replies) or wire.errors(replies)[0]["C"]) in [[("1",)], "0A000"]
