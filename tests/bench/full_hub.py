"""The parts that fill one hub, and have no peer. Each gives the lines of a table of its own."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from fleet import MUSTER, benches
from measure import number, output
from shared import stores


def verdict(figure: float, most: float) -> str:
    return f"{most:,g}, {'met' if figure <= most else 'missed'}"


def spread(figures: dict[str, float]) -> str:
    return f"{number(figures['p50'])} / {number(figures['p95'])}"


def on_sqlite(folder: Path) -> str:
    return output(benches()["scale"], "--muster", MUSTER, "--folder", folder)


def on_postgresql(folder: Path) -> str:
    flags, variables = stores(["one_node", "tenth", "full"])
    arguments = (f"--hub-arg={flag}" for flag in flags)
    return output(
        benches()["scale"], "--muster", MUSTER, "--folder", folder, *arguments, env=os.environ | variables
    )


def scale(folder: Path) -> Iterator[str]:
    yield (
        "| one hub | hub CPU for a job (ms) | over that at a tenth | jobs/s | peak memory (MiB) "
        "| cores for idle nodes | submit to assignment, p50 / p95 (ms) | one log (MiB/s) |"
    )
    yield "|---" * 8 + "|"
    yield "| at most | 0.55 | 1.5 | | 1,024 | | | |"
    for kind, run in [("SQLite and a folder", on_sqlite), ("PostgreSQL and S3", on_postgresql)]:
        found = json.loads(run(folder))
        full = found["full"]
        cells = [
            f"{kind}, {full['nodes']:,} nodes, {full['jobs']:,} jobs",
            f"{full['hub_cpu_ms_per_job']:.2f}",
            f"{found['cost_full_over_tenth']:.2f}",
            *(number(full[key]) for key in ["jobs_per_second", "peak_rss_mib", "heartbeat_cores"]),
            spread(full["submit_to_assignment_ms"]),
            number(found["one_node"]["log_mib_per_second"]),
        ]
        yield f"| {' | '.join(cells)} |"


def console(_folder: Path) -> Iterator[str]:
    found = json.loads(output(benches()["console"], "--muster", MUSTER))
    pages, browser = found["pages"], found["browser"]
    yield "| console | p50 / p95 (ms) | at most |\n|---|---|---|"
    slowest = sorted(pages, key=lambda name: -pages[name]["p95_ms"])
    for name in slowest[:5]:
        p50, p95 = pages[name]["p50_ms"], pages[name]["p95_ms"]
        yield f"| Page: {name.replace('_', ' ')} | {number(p50)} / {number(p95)} | {verdict(p95, 100)} |"
    rest = pages[slowest[5]]
    yield (
        f"| The slowest of the other {len(pages) - 5} pages | {number(rest['p50_ms'])} / "
        f"{number(rest['p95_ms'])} | {verdict(rest['p95_ms'], 100)} |"
    )
    first = found["first_look_at_the_change"]
    answer = first["answer_ms"]
    yield f"| First look at the change: its page | {number(answer)} | {verdict(answer, 100)} |"
    yield f"| First look at the change: its diff | {number(first['ready_ms'])} | |"
    for name, seen in browser.items():
        p50, p95 = seen["frame"]["p50_ms"], seen["frame"]["p95_ms"]
        yield f"| Between Chromium's frames: {name.replace('_', ' ')} | {number(p50)} / {number(p95)} | |"
