"""Results as text for a terminal."""

from typing import Any


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def evaluation_table(report: dict[str, Any]) -> str:
    lines = [
        f"{report['split']}: {report['images']:,} images, "
        f"step {report['step']:,}, {report['weights']} weights"
    ]
    if not report["labelled"]:
        file = report.get("submission", "detections.json")
        return f"{lines[0]}\nIt has no labels, and so no score. Send {file} to its test server."
    for prefix in ("AP", "AR"):
        lines.append(
            "  ".join(f"{k} {_figure(v)}" for k, v in report.items() if k.startswith(prefix))
        )
    columns = {"AP": report["per_class"]}
    if "voc_mAP" in report:
        lines.append(f"mAP {_figure(report['voc_mAP'])} ({report['voc_protocol']})")
        columns["VOC AP"] = report["voc_per_class"]
    names = [name for name, value in report["per_class"].items() if value is not None]
    width = max(map(len, ["class", *map(_printable, names)]))
    lines += ["", f"{'class':<{width}}" + "".join(f"{title:>8}" for title in columns)]
    for name in names:
        figures = "".join(f"{_figure(column[name]):>8}" for column in columns.values())
        lines.append(f"{_printable(name):<{width}}{figures}")
    return "\n".join(lines)


def summary_table(report: dict[str, Any]) -> str:
    height, width = report["image_size"]
    lines = [
        f"{height}x{width}, {report['num_classes']} classes; FLOPs are multiply-adds",
        f"{'part':<12}{'parameters':>12}{'GFLOPs':>10}",
    ]
    for part, counts in {**report["parts"], "total": report}.items():
        lines.append(f"{part:<12}{counts['parameters']:>12,}{counts['flops'] / 1e9:>10.3f}")
    if "fps" in report:
        lines.append(
            f"{report['fps']:.1f} FPS with NMS; the neck alone takes "
            f"{1000 * report['neck_seconds']:.1f} ms ({report['device']})"
        )
    return "\n".join(lines)
