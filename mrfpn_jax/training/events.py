"""The log and the evaluations once more, as TensorBoard's events."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from mrfpn_jax.files import GrowingFile, children


class Events:
    """tensorboardX's own writer has a thread and a buffer, and would lose steps in a kill."""

    def __init__(self, folder: epath.Path) -> None:
        # TensorBoard follows only the file whose name sorts last.
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.mrfpn"
        self.file = GrowingFile(self._path)

    def begin(self, lines: Iterable[dict[str, Any]], evaluations: Iterable[dict[str, Any]]) -> None:
        """Replaces the earlier files, which may hold steps that will be taken again."""
        known = [*(("train", x) for x in lines), *(("eval", x) for x in evaluations)]
        events = [_event(*entry) for entry in sorted(known, key=lambda entry: entry[1]["step"])]
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        self.file = GrowingFile(self._path, b"".join(map(_record, [version, *events])))
        self.file.rewrite()
        for file in children(self._path.parent):
            if file.suffix == ".mrfpn" and file != self._path:
                file.unlink()

    def add(self, group: str, figures: Mapping[str, Any]) -> None:
        self.file.append(_record(_event(group, figures)))


def _event(group: str, figures: Mapping[str, Any]) -> Event:
    values = [
        Summary.Value(tag=f"{group}/{name}", simple_value=value)
        for name, value in figures.items()
        if name != "step" and value is not None
    ]
    return Event(wall_time=time.time(), step=figures["step"], summary=Summary(value=values))


def _record(event: Event) -> bytes:
    """TFRecord's framing: the length and the contents, each followed by its checksum."""
    contents = event.SerializeToString()
    parts = len(contents).to_bytes(8, "little"), contents
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)
