"""docs/tutorial.md, followed to the letter but for the addresses."""

import os
import re
import shlex
import subprocess

from harness import ROOT, Service, binary, free_port

PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_the_tutorial_works(start_cluster, issuer, tmp_path):
    cluster = start_cluster(hba=["host all notes_agent 127.0.0.1/32 scram-sha-256"])
    port = free_port()
    page = PAGE.replace("https://idp.example", issuer.url)
    page = page.replace("5432", str(cluster.port)).replace("6543", str(port))
    sql, config, commands, login = re.findall(r"```\w+\n(.*?)```", page, re.S)

    cluster.db("postgres").sql("CREATE DATABASE notes")
    db = cluster.db("notes")
    assert db.psql("-v", "ON_ERROR_STOP=1", input=sql).stderr == ""

    (tmp_path / "pg-deputy.toml").write_text(config)
    secrets = {"AGENT_SECRET": "a-random-word-of-my-own", "CLIENT_SECRET": "chat-app-secret"}
    *setup, serve = [
        [binary("pg-deputy"), *shlex.split(line)[1:]] for line in commands.splitlines()
    ]
    for argv in setup:
        subprocess.run(argv, cwd=tmp_path, env=os.environ | secrets, check=True)

    issuer.behave(auto_answer="approve", interval=0)
    path = f"{os.path.dirname(cluster.bin('psql'))}:{os.environ['PATH']}"
    env = secrets | {"TOKEN": issuer.user_token("alice"), "PATH": path}
    steps = re.findall(r"^\| `(.*)` \| `(.*)` \|$", page, re.M)
    assert len(steps) == 6
    with Service(serve, port=port, env=secrets, cwd=tmp_path):
        for statement, expected in steps:
            shell = ["sh", "-c", f"{login.strip()} -XAt 2>&1"]
            answer = subprocess.check_output(shell, input=statement, env=env, text=True)
            assert expected in answer
            assert "surprise" not in answer
    assert db.sql("SELECT body FROM notes ORDER BY id") == [("plan the surprise",), ("call mum",)]
