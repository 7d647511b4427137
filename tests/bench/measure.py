"""What every part of the benchmark measures with."""

import math
import os
import random
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SLOTS = 8
STARTS = 30
BURST = 500
# Daemons have this long to settle before their memory is read.
SETTLE = 5.0

Samples = list[float]


def p50(samples: Sequence[float]) -> float:
    return statistics.median(samples)


def p95(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(len(samples) * 0.95) - 1]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def timed(action: Callable[[], object], count: int, pause: float = 0) -> Samples:
    """Seconds for each of `count` calls, with a pause before each."""
    samples = []
    for _ in range(count):
        time.sleep(pause)
        began = time.perf_counter()
        action()
        samples.append(time.perf_counter() - began)
    return samples


def until(what: str, holds: Callable[[], object], patience: float = 300) -> None:
    end = time.monotonic() + patience
    while not holds():
        if time.monotonic() > end:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.02)


def starts(folder: Path, logs: str, run: Callable[..., object]) -> Samples:
    """Seconds from `run` to its job's first instruction. `logs` matches the files that hold jobs' output."""

    def stamps() -> list[int]:
        return [int(text) for file in folder.glob(logs) if (text := file.read_text()).endswith("\n")]

    pauses = random.Random(0)
    samples: Samples = []
    for _ in range(STARTS + 1):
        # At random, so that no submit is in step with a scheduler's timers.
        time.sleep(pauses.uniform(0.05, 0.65))
        submitted = time.time_ns()
        run("/bin/date", "+%s%N")
        # Looking takes work, which must not get in the job's way.
        time.sleep(0.05)
        until("the job has run", lambda: len(stamps()) > len(samples))
        samples.append((max(stamps()) - submitted) / 1e9)
    return samples[1:]


def output(*command: str | Path, **options: Any) -> str:
    ran = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if ran.returncode != 0:
        raise RuntimeError(f"{command} exited with {ran.returncode}: {ran.stderr[-2000:]}")
    return str(ran.stdout).strip()


@contextmanager
def daemon(*command: str | Path, **options: Any) -> Iterator[int]:
    """Yields its process id."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, **options) as process:
        try:
            yield process.pid
        finally:
            process.terminate()


def mebibytes(kind: str, pids: Sequence[int]) -> float:
    """`kind` is Rss or Pss."""
    files = (Path(f"/proc/{pid}/smaps_rollup") for pid in pids)
    lines = (line.split() for file in files for line in file.read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0] == f"{kind}:") / 1024


def processes(is_wanted: Callable[[list[str]], bool]) -> list[int]:
    """Those whose command lines are wanted."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            words = (folder / "cmdline").read_text(errors="replace").split("\0")[:-1]
        except OSError:
            continue
        if is_wanted(words):
            found.append(int(folder.name))
    return found


def sleepers(seconds: str) -> int:
    return len(processes(lambda words: words[1:] == [seconds] and words[0].endswith("sleep")))


def disk_mebibytes(folder: Path) -> float:
    """Without what is mounted under it, and with each linked file once."""
    # A file that goes while `du` runs makes it fail, and leaves its sum right.
    ran = subprocess.run(["du", "-skx", folder], capture_output=True, text=True, check=False)
    return int(ran.stdout.split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    """With that of its children, running or ended."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = [
            child
            for file in Path(f"/proc/{pid}/task").glob("*/children")
            for child in file.read_text().split()
        ]
    except OSError:
        return 0
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(
        cpu_seconds(int(child)) for child in children
    )


@contextmanager
def peak_memory(program: Path) -> Iterator[Samples]:
    """Collects the anonymous MiB of each process of that program, every 20 ms."""
    samples: Samples = []
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.02):
            for pid in processes(lambda words: bool(words) and Path(words[0]).name == program.name):
                with suppress(OSError):
                    samples.append(mebibytes("Anonymous", [pid]))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        has_ended.set()
        watcher.join()
