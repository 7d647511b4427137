"""Jobs of a project with many installed files in its cache, beside one plain copy of them."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import measure
from fleet import Fleet, fleet
from measure import SLOTS, Samples, output, timed
from parts import Row, Setting

# As an installer does, it leaves alone what is already there.
SETUP = "test -d installed || tar -xf packages.tar"


def project(hub: Fleet, files: int) -> Path:
    """Its setup installs files of 6 kB, fifty to a folder. A first job has saved its cache."""
    top = hub.repository("echo installed > .gitignore")
    for number in range(files):
        file = top / "installed" / f"package{number // 1000}" / f"folder{number // 50}" / f"file{number}.js"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{number:59}\n" * 100)
    (top / ".muster.toml").write_text(
        f'setup = "{SETUP}"\nchecks = ["test -d installed"]\ncaches = ["installed"]\n'
    )
    hub.shell(top, "tar -czf packages.tar installed; git add .; git commit -qm packages")
    hub.muster("run", "--", "true", cwd=top)
    return top


def on_new_commits(hub: Fleet, top: Path, pause: float) -> Samples:
    def run() -> None:
        if not hub.job("run", "--", "sh", "-c", "echo edit >> file", cwd=top)["result_commit"]:
            raise RuntimeError("the job has no result")

    samples = []
    for _ in range(6):
        hub.shell(top, "echo more >> file; git commit -qam more")
        samples += timed(run, 1, pause)
    return samples[1:]


def plain_copies(top: Path) -> Samples:
    samples = []
    for _ in range(3):
        output("sync")
        samples += timed(lambda: output("cp", "-a", top / "installed", top.parent / "copy"), 1)
        shutil.rmtree(top.parent / "copy")
    return samples


def disk_for_jobs(hub: Fleet, top: Path) -> Samples:
    """The MiB that the node's folder takes while every slot has a job."""
    jobs = [hub.muster("run", "--detach", "--", "sleep", "601", cwd=top) for _ in range(SLOTS)]
    measure.until("every slot is taken", lambda: measure.sleepers("601") == SLOTS)
    time.sleep(2)
    used = measure.disk_mebibytes(hub.state / "node")
    for job in jobs:
        hub.muster("cancel", job)
    return [used]


def cache(setting: Setting) -> Iterator[Row]:
    for files, user, target in [(20_000, "root", 2), (20_000, "nobody", 2), (100_000, "root", 10)]:
        with fleet(setting.folder, user=user) as hub:
            top = project(hub, files)
            ours, who = (
                on_new_commits(hub, top, files / 5000),
                "root" if user == "root" else "an ordinary user",
            )
            name = f"A job and its check on a new commit, {files:,} cached files, as {who}"
            yield Row(name, "ms", ours, {"`cp -a`": plain_copies(top)}, target)
            if (files, user) == (20_000, "root"):
                twice = {"two copies": [2 * measure.disk_mebibytes(top / "installed")]}
                yield Row(
                    f"The node's disk with {SLOTS} such jobs at once",
                    "MiB",
                    disk_for_jobs(hub, top),
                    twice,
                    1,
                )
