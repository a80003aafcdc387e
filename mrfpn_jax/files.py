"""Where caches live, and writes that a crash cannot leave half done."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mrfpn_jax.errors import UserError

AUDIT_FILE = "audit.json"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mrfpn_jax"


def common_folder(files: Iterable[str]) -> str:
    """The start that all the paths share, up to and with its last slash."""
    folders = list({file[: file.rfind("/") + 1] for file in files})
    shared = os.path.commonprefix(folders)  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def require_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not a folder that can be written. Pick another {flag}.")


def write_atomically(path: Path, *contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.writelines(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(value, indent=indent, allow_nan=False) + "\n").encode())
