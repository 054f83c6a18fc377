import os

import psycopg2


def connect(url, fresh_token):
    return psycopg2.connect(url, password=f"{os.environ['AGENT_SECRET']}:{fresh_token()}")


def renew(connection, fresh_token):
    with connection.cursor() as cursor:
        cursor.execute("SET deputy.token = %s", [fresh_token()])
