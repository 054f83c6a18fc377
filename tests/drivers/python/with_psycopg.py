import os

from psycopg_pool import ConnectionPool


def open_pool(url, fresh_token):
    return ConnectionPool(
        url,
        kwargs=lambda: {"password": f"{os.environ['AGENT_SECRET']}:{fresh_token()}"},
        check=ConnectionPool.check_connection,  # replaces a connection whose token has expired
        min_size=1,
        max_size=4,
        open=True,
    )
