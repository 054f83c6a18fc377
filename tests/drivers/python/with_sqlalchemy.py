import os

import sqlalchemy


def open_engine(url, fresh_token):
    # The ping replaces a connection whose token has expired.
    engine = sqlalchemy.create_engine(url, pool_pre_ping=True)

    @sqlalchemy.event.listens_for(engine, "do_connect")
    def add_password(dialect, record, args, params):
        params["password"] = f"{os.environ['AGENT_SECRET']}:{fresh_token()}"

    return engine
