"""Hubs on the PostgreSQL and S3 servers of tests/servers."""

import os
import secrets
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from fleet import MUSTER, Fleet, environment
from measure import daemon, number, output, p50, timed, until

TAKEOVERS = 5


def stores(runs: list[str]) -> tuple[list[str], dict[str, str]]:
    """The flags and variables of a hub on new stores. `{run}` in the flags stands for one of `runs`."""
    server, name = os.environ["TEST_POSTGRES"], f"bench_{secrets.token_hex(4)}"
    for run in runs:
        output("psql", "-Xq", f"{server}/postgres", "-c", f"CREATE DATABASE {name}_{run}")
    variables = {
        "MUSTER_MASTER_KEY": secrets.token_hex(32),
        "AWS_ENDPOINT_URL": os.environ["TEST_S3"],
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
    }
    return [f"--database={server}/{name}_{{run}}", f"--blobs=s3://muster/{name}/{{run}}"], variables


def takeover(folder: Path) -> Iterator[str]:
    """From killing the leader under load until a new job has run. Each successor has an empty folder."""
    flags, variables = stores(["fleet"])
    serve = ["hub", "serve", "--listen=127.0.0.1:0", *(flag.format(run="fleet") for flag in flags)]

    def machine() -> Fleet:
        home = Path(tempfile.mkdtemp(dir=folder))
        return Fleet(environment(home) | {"MUSTER_HOME": str(home / "state")})

    with ExitStack() as daemons:

        def start_hub() -> tuple[Fleet, int]:
            hub = machine()
            pid = daemons.enter_context(daemon(MUSTER, *serve, env=hub.env | variables))
            until("the hub is up", Path(hub.env["MUSTER_HOME"], "login.json").exists)
            return hub, pid

        (first, leader), user, is_over = start_hub(), machine(), threading.Event()
        user.muster("login", first.muster("token", "create", "--role", "admin"))
        user.muster("node", "join", user.muster("token", "create", "--role", "node"))
        daemons.enter_context(daemon(MUSTER, "node", "serve", "--executor=host", "--slots=8", env=user.env))
        until("the node is ready", lambda: "ready" in user.muster("nodes"))

        def run() -> None:
            user.muster("run", "--no-repo", "--", "true")

        def load() -> None:
            while not is_over.is_set():
                run()

        loads, samples = [threading.Thread(target=load) for _ in range(4)], []
        for thread in loads:
            thread.start()
        try:
            for _ in range(TAKEOVERS):
                _, successor = start_hub()
                time.sleep(3)
                os.kill(leader, signal.SIGKILL)
                samples += timed(run, 1)
                leader = successor
            if not all(thread.is_alive() for thread in loads):
                raise RuntimeError("a job failed during a takeover")
        finally:
            is_over.set()
            for thread in loads:
                thread.join()
    yield "| several hubs | p50 / slowest (s) | at most |\n|---|---|---|"
    figures = f"{number(p50(samples))} / {number(max(samples))}"
    yield f"| From the leader's death to the end of a new job | {figures} | 10 |"
