"""The arithmetic and the bookkeeping of the speed table."""

from benchmarks.jobs import Job
from benchmarks.table import Match, Table, row

JOB = Job("train", "fcos_r50_fpn", 512, 512, 2, 90)
PEAKS = {"hardware": "a chip", "flops": 1e11, "bytes": 1e10}


def measured():
    peer = {"work": {"flops": 5e10, "bytes": 1e9}, "peak_bytes": 4e9, "compile_seconds": None}
    matches = {
        "float32": Match(peer, [3, 3], {"ours": [1, 1]}),
        "float32 compiled": Match(peer | {"compile_seconds": 90}, [4, 4], {"ours": [2, 2]}),
        "bfloat16": Match(peer, [1.5, 1.5], {"ours": [1, 1]}),
        "bfloat16 compiled": None,
    }
    return row(JOB, "ours", {"peak_bytes": 2e9, "compile_seconds": 20}, matches, "cpu", PEAKS)


def test_speed_is_against_the_fastest_form_in_its_own_turns():
    _, _, speed, *_, failed, floor, memory, compiling = measured()[2:-2].split(" | ")
    assert (speed, failed, floor) == ("**2.00**, 1.50", "failed", "500: 2.00")
    assert (memory, compiling) == ("2.00, 4.00", "20, 90")


def test_rows_are_kept_until_the_hardware_changes(tmp_path):
    page = tmp_path / "speed.md"
    page.write_text("before\n<!-- cpu table -->\n<!-- cpu table -->\nafter\n")
    Table(page, "cpu", PEAKS).write([measured()])
    Table(page, "cpu", PEAKS).write([])
    lines = page.read_text().splitlines()
    assert (lines[0], lines.count(measured()), lines[-1]) == ("before", 1, "after")
    assert Table(page, "cpu", PEAKS).has(JOB)
    assert Table(page, "cpu", PEAKS | {"flops": 1}).peaks == PEAKS
    assert not Table(page, "cpu", PEAKS).has(
        JOB._replace(task="predict", height=800, width=1344, batch=1)
    )
    assert not Table(page, "cpu", PEAKS | {"hardware": "another"}).has(JOB)
