"""A trace of a few steps, for TensorBoard or Perfetto."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from mrfpn_jax.console import say
from mrfpn_jax.files import AnyPath, in_bucket

_WARM_UP_STEPS, _TRACED_STEPS = 2, 3


def trace_folder(results: AnyPath) -> Path:
    """JAX converts a trace for Perfetto only on a local disk."""
    return Path(tempfile.mkdtemp() if in_bucket(results) else results, "profile")


@contextmanager
def profiled(stream: Iterator[Any], count: int, folder: Path | None) -> Iterator[Iterator[Any]]:
    """The same `count` batches. With a `folder`, the work on a few of the first is traced."""
    if folder is None:
        yield stream
        return
    with closing(_traced(stream, min(_WARM_UP_STEPS, max(count - 1, 0)), folder)) as batches:
        yield batches


def _traced(stream: Iterator[Any], skipped: int, folder: Path) -> Any:
    yield from islice(stream, skipped)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    jax.block_until_ready(jax.live_arrays())
    jax.profiler.start_trace(folder, create_perfetto_trace=True, profiler_options=options)
    try:
        for number, batch in enumerate(islice(stream, _TRACED_STEPS)):
            with jax.profiler.StepTraceAnnotation("batch", step_num=number):
                yield batch
    finally:
        jax.block_until_ready(jax.live_arrays())
        jax.profiler.stop_trace()
        newest = max(folder.rglob("perfetto_trace.json.gz"))
        say(
            f"Profile: open {newest} at https://ui.perfetto.dev, "
            f"or run: tensorboard --logdir {shlex.quote(str(folder))}"
        )
    yield from stream
