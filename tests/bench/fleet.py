"""A hub and one node of the optimized build, with the default settings but for those that are named."""

import json
import os
import pwd
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import measure
from measure import Samples, output

MUSTER = Path(os.environ.get("BENCH_MUSTER", "target/optimized/muster")).absolute()


@cache
def benches() -> dict[str, str]:
    """The path of each of cargo's benchmark programs."""
    lines = output(
        "cargo",
        "bench",
        "--locked",
        "--profile=optimized",
        "--no-run",
        "--package=muster-fleet",
        "--bench",
        "*",
        "--message-format=json",
    )
    built = (message for message in map(json.loads, lines.splitlines()) if message.get("executable"))
    return {message["target"]["name"]: message["executable"] for message in built}


def environment(home: Path) -> dict[str, str]:
    author = {
        f"GIT_{who}_{part}": "bench@example.com"
        for who in ["AUTHOR", "COMMITTER"]
        for part in ["NAME", "EMAIL"]
    }
    inherited = {name: os.environ[name] for name in ["PATH", "DOCKER_HOST"] if name in os.environ}
    return inherited | author | {"HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1"}


@dataclass
class Fleet:
    env: dict[str, str]
    program: Path = MUSTER
    # The options of `subprocess.run` that make a command the fleet's user's.
    user: dict[str, Any] = field(default_factory=dict)

    @property
    def state(self) -> Path:
        return Path(self.env["MUSTER_HOME"])

    def muster(self, *words: str, cwd: Path | None = None) -> str:
        return output(self.program, *words, env=self.env, cwd=cwd or self.env["HOME"], **self.user)

    def job(self, *words: str, cwd: Path) -> dict[str, Any]:
        """Runs a command that ends with a job, and gives that."""
        return dict(json.loads(self.muster(words[0], "--json", *words[1:], cwd=cwd)))

    def shell(self, folder: Path, script: str) -> str:
        return output("sh", "-ec", script, cwd=folder, env=self.env, **self.user)

    def repository(self, script: str = ":") -> Path:
        """One that the fleet's user owns, with what `script` makes as its first commit."""
        folder = Path(self.shell(Path(self.env["HOME"]), "mktemp -d -p ."))
        top = Path(self.env["HOME"]) / folder
        self.shell(
            top,
            f"git init -q; git config gc.auto 0; echo 0 > file; {script}; git add .; git commit -qm first",
        )
        return top

    def over_grpc(self, measure: str, isolation: str, count: int) -> Samples:
        return list(json.loads(output(benches()["submit"], measure, isolation, str(count), env=self.env)))

    def pid(self, daemon: str) -> int:
        """Of the process that holds the daemon's lock."""
        inode = (self.state / daemon / "lock").stat().st_ino
        locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        return next(int(lock[-4]) for lock in locks if lock[-3].endswith(f":{inode}"))


@contextmanager
def fleet(
    folder: Path, image: str | None = None, is_warm: bool = True, user: str = "root", settings: str = ""
) -> Iterator[Fleet]:
    """`settings` is the text of its `muster.toml`."""
    home, account = Path(tempfile.mkdtemp(dir=folder)), pwd.getpwnam(user)
    variables = {"MUSTER_HOME": str(home / "state"), "MUSTER_ALLOW_HOST": user}
    started = Fleet(environment(home) | variables | ({} if is_warm else {"MUSTER_SPARES": "0"}))
    if account.pw_uid != 0:
        # That user may not be able to reach the build.
        started.program = Path(shutil.copy(MUSTER, home))
        started.user = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        os.chown(home, account.pw_uid, account.pw_gid)
    started.shell(home, f"mkdir -m 700 state; echo {shlex.quote(settings)} > state/muster.toml")
    executor = ["--executor", "docker", "--image", image] if image else ["--executor", "host"]
    try:
        started.muster("up", "--slots", str(measure.SLOTS), "--listen", "127.0.0.1:0", *executor)
        yield started
    finally:
        started.muster("down")
        shutil.rmtree(home)
