"""From timings to the rows of docs/speed.md."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.jobs import FORMS, JOBS, Job

NOT_MEASURED = "not measured"


@dataclass
class Match:
    """One of the peer's forms, and each of our variants in the turns between its own."""

    about: dict[str, Any]
    seconds: list[float] = field(default_factory=list)
    ours: dict[str, list[float]] = field(default_factory=dict)

    def speed(self, variant: str) -> float:
        return statistics.median(self.seconds) / statistics.median(self.ours[variant])


def _milliseconds(seconds: list[float]) -> str:
    low, middle, high = statistics.quantiles(seconds, method="inclusive")
    return f"{1000 * middle:,.{int(middle < 0.1)}f} ±{50 * (high - low) / middle:.0f}%"


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def row(
    job: Job,
    variant: str,
    about: dict[str, Any],
    matches: dict[str, Match | None],
    device: str,
    peaks: dict[str, Any],
) -> str:
    """`about` is of our variant. A form that failed has no match."""
    done = {form: match for form, match in matches.items() if match}
    precision = FORMS[device][0]
    equal = min(x.speed(variant) for form, x in done.items() if form.startswith(precision))
    best = min(match.speed(variant) for match in done.values())
    ours = [seconds for match in done.values() for seconds in match.ours[variant]]
    floor = max(amount / peaks[kind] for kind, amount in done[precision].about["work"].items())
    forms = (
        f"{_milliseconds(done[form].seconds)}: {done[form].speed(variant):.2f}"
        if form in done
        else "failed" * (form in matches)
        for form in FORMS[device]
    )
    peer_bytes = done[precision].about["peak_bytes"]
    compiling = [x.about["compile_seconds"] for x in done.values() if x.about["compile_seconds"]]
    return _line(
        f"`{job}`",
        variant,
        f"**{equal:.2f}**, {best:.2f}",
        _milliseconds(ours),
        *forms,
        f"{1000 * floor:,.{int(floor < 0.1)}f}: {statistics.median(ours) / floor:.2f}",
        f"{about['peak_bytes'] / 1e9:.2f}, {peer_bytes / 1e9:.2f}",
        ", ".join(f"{x:.0f}" for x in (about["compile_seconds"], *compiling[:1])),
    )


class Table:
    """One device's table in `page`. Rows of other hardware give way to the first new one.

    A table keeps its `peaks`, so that all its floors rest on the same ones.
    """

    def __init__(self, page: Path, device: str, peaks: dict[str, Any]) -> None:
        self._page, self._device, self.peaks = page, device, peaks
        self._marker = f"<!-- {device} table -->\n"
        table = page.read_text().split(self._marker)[1]
        self._rows = {
            _key(f"| `{job}` | {variant} |"): _line(f"`{job}`", variant, NOT_MEASURED)
            for jobs in JOBS[device].values()
            for job in jobs
            for variant in job.variants(device)
        }
        if found := re.match(
            rf"{re.escape(peaks['hardware'])}, measured at (\d+) \S+ and (\d+)", table
        ):
            self.peaks = peaks | {"flops": 1e9 * int(found[1]), "bytes": 1e9 * int(found[2])}
            self._rows |= {_key(x): x for x in table.splitlines() if x.startswith("| `")}

    def has(self, job: Job) -> bool:
        key = f"`{job}`", job.variants(self._device)[0]
        return NOT_MEASURED not in self._rows.get(key, NOT_MEASURED)

    def write(self, rows: list[str]) -> None:
        self._rows |= {_key(line): line for line in rows}
        peaks = self.peaks
        forms = (f"peer, {form}" for form in FORMS[self._device])
        head = ("job", "model", "speed", "ours", *forms, "floor", "peak GB", "compile s")
        lines = (
            f"{peaks['hardware']}, measured at {peaks['flops'] / 1e9:.0f} GFLOP/s "
            f"and {peaks['bytes'] / 1e9:.0f} GB/s.\n",
            _line(*head),
            "|-" * len(head) + "|",
            *self._rows.values(),
        )
        before, _, after = self._page.read_text().split(self._marker)
        self._page.write_text(self._marker.join((before, "\n".join(lines) + "\n\n", after)))


def _key(line: str) -> tuple[str, ...]:
    return tuple(cell.strip() for cell in line.split("|")[1:3])
