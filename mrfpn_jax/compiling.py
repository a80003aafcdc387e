"""The compile cache."""

from contextlib import suppress
from pathlib import Path

import jax
from filelock import FileLock

from mrfpn_jax.files import cache_folder

_CACHE_BYTES = 4 * 2**30
_LOCK_SECONDS = 10


def use_compile_cache() -> None:
    """Unless JAX has a folder already. A bounded cache is one that JAX locks between runs."""
    folder = cache_folder() / "xla"
    if jax.config.values["jax_compilation_cache_dir"] not in (None, str(folder)):
        return
    # Some file systems have no locks. Without a cache, a run only starts later.
    with suppress(OSError, NotImplementedError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # its files are machine code
        _drop_unfinished(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def _drop_unfinished(folder: Path) -> None:
    """JAX writes a program and then its time, and never replaces one that was cut short."""
    with FileLock(folder / ".lockfile", _LOCK_SECONDS):
        for program in folder.glob("*-cache"):
            if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
                program.unlink()
