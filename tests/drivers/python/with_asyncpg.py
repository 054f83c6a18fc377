import os

import asyncpg


def open_pool(url, fresh_token):
    return asyncpg.create_pool(
        url,
        password=lambda: f"{os.environ['AGENT_SECRET']}:{fresh_token()}",
        min_size=1,
    )
