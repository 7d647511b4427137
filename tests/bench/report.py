"""Runs the parts of the benchmark that are asked for, and prints their tables in Markdown."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

import caches
import full_hub
import growth
import parts
import peers
import shared
from measure import BURST, Samples, number, output, p50, p95
from parts import Row

ROWS = {
    part.__name__: part
    for part in [
        parts.start,
        parts.burst,
        parts.container,
        parts.worktree,
        caches.cache,
        parts.memory,
        parts.log,
        parts.proxy,
    ]
}
TABLES = {part.__name__: part for part in [growth.growth, full_hub.scale, shared.takeover, full_hub.console]}
WITH_PEERS = {"start", "burst", "memory"}


def cell(samples: Samples | None, unit: str) -> str:
    """For a rate, the 95th percentile is that of the time, and so the lower figure."""
    if not samples:
        return ""
    figures = [p50(samples), p95(samples)][: len(samples)]
    amount = {"jobs/s": BURST, "MiB/s": 1024}.get(unit)
    shown = (amount / figure if amount else figure * (1000 if unit == "ms" else 1) for figure in figures)
    return " / ".join(map(number, shown))


def line(row: Row) -> str:
    ratio = p50(next(iter(row.others.values()))) / p50(row.warm)
    others = "; ".join(f"{name} {cell(samples, row.unit)}" for name, samples in row.others.items())
    target = f"{row.target:.2g}, {'met' if ratio >= row.target else 'missed'}" if row.target else ""
    cells = [f"{row.measure} ({row.unit})", cell(row.warm, row.unit), cell(row.cold, row.unit), others]
    return f"| {' | '.join([*cells, number(ratio), target])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*ROWS, *TABLES]
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--image", required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--folder", help="where to work, on the disk to be measured; any user must be able to enter it"
    )
    arguments = parser.parse_args()
    wanted = arguments.parts or names
    if unknown := set(wanted) - set(names):
        parser.error(f"there is no part {', '.join(unknown)}")
    if os.geteuid() != 0:
        parser.error("the peers' namespaces need root")

    with tempfile.TemporaryDirectory(prefix="muster-bench-", dir=arguments.folder) as name:
        folder = Path(name)
        folder.chmod(0o755)
        engine = output("docker", "version", "--format", "{{.Server.Version}}")
        disk = output("findmnt", "--noheadings", "--output", "FSTYPE", "--target", folder)
        print(
            f"{os.cpu_count()} cores, Linux {platform.release()}, {disk}, Docker Engine {engine}\n",
            flush=True,
        )
        setting = parts.Setting(
            folder, arguments.image, peers.figures(folder, wanted) if WITH_PEERS & set(wanted) else {}
        )
        if set(ROWS) & set(wanted):
            print(
                "| measure, p50 / p95 | warm | cold | beside | times better | target |",
                "|---" * 6 + "|",
                sep="\n",
            )
        for part in (part for name, part in ROWS.items() if name in wanted):
            for row in part(setting):
                print(line(row), flush=True)
        for table in (table for name, table in TABLES.items() if name in wanted):
            print(flush=True)
            for text in table(folder):
                print(text, flush=True)


if __name__ == "__main__":
    main()
