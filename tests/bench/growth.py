"""What must stay flat, or grow in line with the work. It gives the lines of a table."""

import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import measure
from fleet import Fleet, fleet
from full_hub import verdict
from measure import disk_mebibytes, number, p50, timed

ALL = ["gc", "--older-than", "1ms"]
AGENT = """[agents.append]
program = "sh"
arguments = ["-c", '''
  test -e data || head -c 1M /dev/urandom > data; echo line >> data
  echo said >> ~/.append/one; echo '{"type": "result", "result": "Done.", "session_id": "one"}'
''']
events = "claude"
resume_arguments = ["{session}"]
state_folder = ".append"
conversation = ["{session}"]
"""


@dataclass
class Line:
    """`figure` may be `most` times `beside`."""

    work: str
    figure: float
    baseline: str
    beside: float
    most: float


def cpu_ms(hub: Fleet, action: Callable[[], object], daemons: list[str]) -> float:
    """Of those daemons with their helpers, and of the commands that `action` runs."""

    def seconds() -> float:
        commands = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (
            commands.ru_utime
            + commands.ru_stime
            + sum(measure.cpu_seconds(hub.pid(name)) for name in daemons)
        )

    before = seconds()
    action()
    return (seconds() - before) * 1000


def submit(hub: Fleet, top: Path, count: int) -> None:
    for _ in range(count):
        hub.shell(top, "echo more >> file; git commit -qam more")
        hub.muster("run", "--", "true", cwd=top)


def first_job_of_a_new_node(hub: Fleet, top: Path) -> float:
    node = Fleet(hub.env | {"MUSTER_HOME": tempfile.mkdtemp(dir=hub.env["HOME"])})
    name = f"new-{time.time_ns()}"
    node.muster("node", "join", hub.muster("token", "create", "--role", "node"), "--name", name)
    with measure.daemon(node.program, "node", "serve", "--executor", "host", env=node.env):
        hub.muster("run", "--no-repo", "--node", name, "--", "true")
        [seconds] = timed(lambda: hub.muster("run", "--node", name, "--", "true", cwd=top), 1)
    hub.muster("node", "revoke", name)
    return seconds * 1000


def costs(hub: Fleet, top: Path) -> dict[str, float]:
    """It submits 30 more commits."""
    return {
        "CPU for a job (ms)": cpu_ms(hub, lambda: submit(hub, top, 30), ["hub", "node"]) / 30,
        "a new node's first job (ms)": p50([first_job_of_a_new_node(hub, top) for _ in range(3)]),
        "the node's mirror (MiB)": disk_mebibytes(hub.state / "node/mirrors"),
    }


def submits(folder: Path) -> Iterator[Line]:
    with fleet(folder) as hub:
        top, done = hub.repository("seq 200 | xargs -I{} sh -c 'head -c 10k /dev/urandom > part{}'"), 0
        for count in [50, 500, 1500]:
            submit(hub, top, count - 30 - done)
            with fleet(folder) as fresh:
                fresh.shell(top.parent, f"git clone -q --no-local {top} {fresh.env['HOME']}/clone")
                clone = Path(fresh.env["HOME"]) / "clone"
                fresh.muster("run", "--", "true", cwd=clone)
                baselines = costs(fresh, clone)
            for name, figure in costs(hub, top).items():
                yield Line(
                    f"After {count:,} submits, {name}", figure, "a fresh hub and clone", baselines[name], 1.5
                )
            done = count


def pulls(folder: Path) -> Iterator[Line]:
    def cost(hub: Fleet, files: int) -> float:
        top = hub.repository()
        job = hub.job("run", "--", "sh", "-c", f"for n in $(seq {files}); do echo $n > new$n; done", cwd=top)
        return cpu_ms(hub, lambda: hub.muster("pull", job["id"], cwd=top), ["hub"])

    with fleet(folder) as hub:
        small = cost(hub, 1000)
        for files in [4000, 20_000]:
            yield Line(
                f"CPU to pull {files:,} files (ms)",
                cost(hub, files),
                "1,000 files",
                small,
                files / 1000 * 1.5,
            )


def follow_ups(folder: Path) -> Iterator[Line]:
    with fleet(folder, settings=AGENT) as hub:
        top, packs = hub.repository(), hub.state / "hub/blobs/packs"
        job = hub.job("run", "--agent", "append", "begin", cwd=top)
        first = disk_mebibytes(packs)
        for _ in range(100):
            job = hub.job("continue", job["id"], "one more line", cwd=top)
        yield Line(
            "Packs after 100 one-line `continue`s (MiB)", disk_mebibytes(packs), "the first result", first, 3
        )
        hub.muster("pull", job["id"], cwd=top)
        hub.muster(*ALL)
        yield Line(
            "The same after `pull` and `gc` (MiB)", disk_mebibytes(packs), "the first result", first, 0.1
        )


def refusals(folder: Path) -> Iterator[Line]:
    with fleet(folder) as hub:
        top, blobs = hub.repository("head -c 1M /dev/urandom > data"), hub.state / "hub/blobs"
        hub.muster("run", "--", "true", cwd=top)
        before = disk_mebibytes(blobs)
        for _ in range(20):
            hub.shell(top, "head -c 1M /dev/urandom > data")
            with suppress(RuntimeError):
                hub.muster("run", "--dirty", "--label", "no=node", "--", "true", cwd=top)
        if disk_mebibytes(blobs) < before + 20:
            raise RuntimeError("the snapshots were not sent")
        hub.muster(*ALL)
        yield Line(
            "Blobs after 20 refused snapshots and `gc` (MiB)", disk_mebibytes(blobs), "before", before, 1.1
        )


def large_file(folder: Path) -> Iterator[Line]:
    with fleet(folder) as hub:
        top = hub.repository("head -c 512M /dev/urandom > large")
        with measure.peak_memory(hub.program) as peak:
            job = hub.job("run", "--", "sh", "-c", "echo more >> large", cwd=top)
            hub.muster("pull", job["id"], cwd=top)
        yield Line(
            "Memory of the largest process, for one large file (MiB)", max(peak), "the file", 512, 0.25
        )


def growth(folder: Path) -> Iterator[str]:
    yield "| growth | figure | beside | ratio | at most |\n|---|---|---|---|---|"
    for part in [submits, pulls, follow_ups, refusals, large_file]:
        for line in part(folder):
            ratio = line.figure / line.beside
            cells = [line.work, number(line.figure), f"{line.baseline} {number(line.beside)}", number(ratio)]
            yield f"| {' | '.join(cells)} | {verdict(ratio, line.most)} |"
