"""Times ours and the peers, taking turns in one run, and writes the table of docs/speed.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.jobs import FORMS, JOBS, Job
from benchmarks.table import Match, Table, row
from benchmarks.worker import PEER_PYTHON, ROOT, Side, Worker


def measure(
    job: Job, args: argparse.Namespace, peaks: dict[str, Any], deadline: float | None
) -> list[str]:
    """Ours stay ready while the peer's forms come one at a time, so that all fit in memory."""
    first, *others = FORMS[args.device]
    module = "peer_effdet" if job.peer == "effdet" else "peer_torch"
    ours: dict[str, Worker] = {}
    about: dict[str, Any] = {}
    with ExitStack() as stack:
        weights = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "peer.safetensors"))

        def play(form: str) -> Match:
            side = Side(job, args.device, form, "", weights)
            with closing(Worker(args.peer_python, module, side, deadline)) as peer:
                match = Match(peer.answer())
                for variant in () if ours else job.variants(args.device):
                    worker = Worker(
                        sys.executable, "ours", side._replace(variant=variant), deadline
                    )
                    ours[variant] = stack.enter_context(closing(worker))
                    about[variant] = worker.answer()
                for _ in range(args.rounds):
                    match.seconds += peer.take_turn()
                    for variant, worker in ours.items():
                        match.ours.setdefault(variant, []).extend(worker.take_turn())
            return match

        matches: dict[str, Match | None] = {first: play(first)}
        for form in (form for form in others if form in (args.form or others)):
            try:
                matches[form] = play(form)
            except ChildProcessError:
                matches[form] = None
    return [row(job, name, about[name], matches, args.device, peaks) for name in ours]


def _job(text: str) -> Job:
    task, model, *numbers = text.split(",")
    return Job(task, model, *map(int, numbers))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=JOBS, default="cpu")
    add("--set", action="append", choices=JOBS["cpu"] | JOBS["gpu"], help="only these jobs")
    add("--job", action="append", type=_job, help="TASK,MODEL,HEIGHT,WIDTH,BATCH,CLASSES[,OBJECTS]")
    add("--form", action="append", choices=FORMS["cpu"], help="only these, and the peer's first")
    add("--rounds", type=int, choices=range(2, 100), default=5, metavar="N")
    add("--minutes", type=float, help="stop then, and leave out the jobs that the table has")
    add("--page", type=Path, default=ROOT / "docs/speed.md")
    add("--peer-python", default=PEER_PYTHON)
    return parser.parse_args()


def main() -> None:
    args = _parse()
    deadline = args.minutes and time.monotonic() + 60 * args.minutes
    sets = JOBS[args.device]
    names = args.set or (() if args.job else sets)
    jobs = [*(args.job or ()), *(job for name in names for job in sets.get(name, ()))]
    peaks = json.loads(
        subprocess.check_output(
            [sys.executable, "-m", "benchmarks.peaks", FORMS[args.device][0]],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu" if args.device == "cpu" else "cuda"},
        )
    )
    table = Table(args.page, args.device, peaks)
    for job in jobs:
        if deadline and table.has(job):
            continue
        try:
            rows = measure(job, args, table.peaks, deadline)
        except TimeoutError:
            print(f"Time ran out in {job}. The same command goes on from there.", file=sys.stderr)
            return
        table.write(rows)
        print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
