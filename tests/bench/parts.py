"""The parts of the benchmark. Each gives rows of the table."""

import http.server
import json
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import measure
from fleet import MUSTER, Fleet, environment, fleet
from measure import BURST, SLOTS, Samples, output, timed

GIB = 1 << 30
FILES = 20_000


@dataclass
class Setting:
    folder: Path
    image: str
    peers: dict[str, dict[str, Any]]

    def of_peers(self, figure: str) -> dict[str, Any]:
        return {name: found[figure] for name, found in self.peers.items() if figure in found}


@dataclass
class Row:
    """Less is better in every sample. The first of `others` is the one to compare with."""

    measure: str
    unit: str
    warm: Samples
    others: dict[str, Samples]
    target: float | None = None
    cold: Samples | None = None


def warm_and_cold(
    setting: Setting, take: Callable[[Fleet], Samples], image: str | None = None
) -> list[Samples]:
    samples = []
    for is_warm in [True, False]:
        with fleet(setting.folder, image, is_warm) as started:
            samples.append(take(started))
    return samples


def start(setting: Setting) -> Iterator[Row]:
    def row(isolation: str, name: str, target: float) -> Row:
        warm, cold = warm_and_cold(setting, lambda hub: hub.over_grpc("start", isolation, measure.STARTS))
        return Row(
            f"Submit to first instruction, {name}", "ms", warm, setting.of_peers("start"), target, cold
        )

    yield row("host", "unconfined", 25)
    yield row("sandbox", "host sandbox", 10)


def burst(setting: Setting) -> Iterator[Row]:
    def row(isolation: str, name: str, target: float) -> Row:
        warm, cold = warm_and_cold(
            setting, lambda hub: [hub.over_grpc("burst", isolation, BURST)[0] for _ in range(3)]
        )
        others = setting.of_peers("burst")
        return Row(f"{BURST} `true` jobs, {SLOTS} slots, {name}", "jobs/s", warm, others, target, cold)

    yield row("host", "unconfined", 35)
    yield row("sandbox", "host sandbox", 15)


def repository(setting: Setting, name: str, files: int) -> Path:
    """Files of about a kilobyte, fifty to a folder."""
    top = setting.folder / name
    for number in range(files):
        file = top / f"part{number // 1000}" / f"folder{number // 50}" / f"file{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"line {line} of file {number}\n" for line in range(50)))
    shell(setting, top, "git init -q; git add .; git -c gc.auto=0 commit -qm first; git gc -q")
    return top


def shell(setting: Setting, folder: Path, script: str) -> str:
    return output("sh", "-ec", script, cwd=folder, env=environment(setting.folder))


def docker_run(image: str) -> None:
    output("docker", "run", "--rm", "--pull", "never", "--network", "none", image, "true")


def container(setting: Setting) -> Iterator[Row]:
    image, own = output("tests/debian-image"), setting.folder / "own"
    shell(setting, setting.folder, f"git clone -q --no-local {Path.cwd()} {own}")

    def runs(count: int, pause: float) -> Callable[[Fleet], Samples]:
        return lambda hub: timed(
            lambda: hub.muster("run", "--no-defaults", "--", "true", cwd=own), count + 1, pause
        )[1:]

    warm, cold = warm_and_cold(setting, runs(20, 1.5), image)
    docker = {"`docker run`": timed(lambda: docker_run(image), 20, 1.5)}
    yield Row("`muster run -- true` on Muster's repository, Debian image", "ms", warm, docker, 5, cold)
    warm, cold = warm_and_cold(setting, runs(100, 0), image)
    docker = {"`docker run`": timed(lambda: docker_run(image), 100)}
    yield Row("The same, each of 100 back to back", "ms", warm, docker, cold=cold)


def worktree(setting: Setting) -> Iterator[Row]:
    large, edit = repository(setting, "large", FILES), "echo edit >> part0/folder0/file0.txt"
    count, pause, trees = 10, 4, iter(range(100))

    def by_hand() -> None:
        tree = setting.folder / f"tree{next(trees)}"
        run = f"docker run --rm --pull never --network none -v {tree}:/w -w /w {setting.image} sh -c '{edit}'"
        shell(
            setting, large, f"git worktree add -q {tree}; {run}; git -C {tree} -c gc.auto=0 commit -qam edit"
        )

    def run(hub: Fleet) -> None:
        if not json.loads(hub.muster("run", "--json", "--", "sh", "-c", edit, cwd=large))["result_commit"]:
            raise RuntimeError("the job has no result")

    def after_commits(hub: Fleet) -> Samples:
        samples = []
        for _ in range(count + 1):
            shell(
                setting, large, "echo more >> part1/folder20/file1000.txt; git -c gc.auto=0 commit -qam more"
            )
            samples += timed(lambda: run(hub), 1, pause)
        return samples[1:]

    others = {"by hand": timed(by_hand, count, pause)}
    warm, cold = warm_and_cold(
        setting, lambda hub: timed(lambda: run(hub), count + 1, pause)[1:], setting.image
    )
    yield Row(f"`muster run` that edits one file of {FILES:,}, container", "ms", warm, others, 6, cold)
    with fleet(setting.folder, setting.image) as hub:
        yield Row("The same, each on a new commit", "ms", after_commits(hub), others, 4)


def helpers() -> set[int]:
    return set(measure.processes(lambda words: "internal" in words and "muster" in " ".join(words)))


def memory(setting: Setting) -> Iterator[Row]:
    strangers, nomad = helpers(), {name: {"Nomad": [size]} for name, size in setting.peers["Nomad"].items()}

    def of_a_job(hub: Fleet, isolation: str) -> Samples:
        words = ["run", "--detach", "--no-repo", "--isolation", isolation, "--", "sleep", "600"]
        jobs = [hub.muster(*words) for _ in range(SLOTS)]
        measure.until("every slot is taken", lambda: measure.sleepers("600") == SLOTS)
        time.sleep(2)
        hub.muster("gc")
        time.sleep(2)
        each = measure.mebibytes("Pss", list(helpers() - strangers)) / SLOTS
        if measure.sleepers("600") != SLOTS:
            raise RuntimeError("a job ended before its memory was read")
        for job in jobs:
            hub.muster("cancel", job)
        return [each]

    with fleet(setting.folder) as hub:
        hub.muster("run", "--no-repo", "--", "true")
        time.sleep(measure.SETTLE)
        yield Row(
            "Idle memory of the hub", "MiB", [measure.mebibytes("Rss", [hub.pid("hub")])], nomad["hub"], 4
        )
        node, spares = (
            measure.mebibytes("Rss", [hub.pid("node")]),
            measure.mebibytes("Pss", list(helpers() - strangers)),
        )
        others = {name: [size] for name, size in setting.of_peers("node").items()}
        yield Row("Idle memory of the node", "MiB", [node + spares], others, 4, [node])
        yield Row("Memory for each job, unconfined", "MiB", of_a_job(hub, "host"), nomad["job"], 10)
        yield Row("The same in the host sandbox", "MiB", of_a_job(hub, "sandbox"), nomad["job"], 10)
    with fleet(setting.folder, setting.image) as hub:
        yield Row(
            "The same in a container, without Docker's own",
            "MiB",
            of_a_job(hub, "container"),
            nomad["job"],
            10,
        )


def text_file(setting: Setting) -> Path:
    file, block = setting.folder / "gibibyte", b"".join(b"%063d\n" % line for line in range(1 << 14))
    with file.open("wb") as opened:
        opened.writelines(block for _ in range(GIB // len(block)))
    output("sync")
    return file


def log(setting: Setting) -> Iterator[Row]:
    source, copy = text_file(setting), setting.folder / "copy"

    def into_file(env: dict[str, str], *command: str | Path) -> float:
        with copy.open("wb") as file:
            [seconds] = timed(
                lambda: subprocess.run(command, stdout=file, stderr=subprocess.DEVNULL, env=env, check=True),
                1,
            )
        output("cmp", source, copy)
        copy.unlink()
        output("sync")
        return seconds

    cat = [into_file(environment(setting.folder), "sh", "-c", f"cat {source} | cat") for _ in range(5)]
    with fleet(setting.folder) as hub:
        ours = [
            into_file(hub.env, MUSTER, "run", "--no-repo", "--isolation", "host", "--", "cat", source)
            for _ in range(5)
        ]
    yield Row("A log of 1 GiB, from job to command line", "MiB/s", ours, {"`cat`": cat}, 1 / 4)


def proxy(setting: Setting) -> Iterator[Row]:
    source = text_file(setting)

    class Download(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Length", str(GIB))
            self.end_headers()
            with source.open("rb") as file:
                self.connection.sendfile(file)

    # A job's own 127.0.0.1 is not reached through the proxy.
    with http.server.HTTPServer(("127.0.0.2", 0), Download) as server, fleet(setting.folder) as hub:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.2:{server.server_port}"
        curl = ["/usr/bin/curl", "-sf", "-o", "/dev/null", "-w", "%{time_total}", f"http://{address}/"]
        direct = {"direct": [float(output(*curl, env=hub.env)) for _ in range(5)]}
        for name, flags in [("a tunnel, as for HTTPS", ["--proxytunnel"]), ("plain HTTP", [])]:
            ours = [
                float(hub.muster("run", "--no-repo", "--allow", address, "--", *curl, *flags))
                for _ in range(5)
            ]
            yield Row(f"A download of 1 GiB through the proxy, {name}", "MiB/s", ours, direct, 1 / 2)
        server.shutdown()
