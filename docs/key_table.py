"""Rebuilds the table of keys in configuration.md from the schema: `python -m docs.key_table`.

The keys, types and defaults come from the config. Only the meanings are written by hand.
"""

import re
from pathlib import Path
from typing import Any

from mrfpn_jax.config.defaults import mrfpn
from mrfpn_jax.config.keys import flatten

PAGE = Path(__file__).with_name("configuration.md")
_TABLE = re.compile(r"(?m)^\| key \|.*\n(?:\|.*\n)+")


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        parts = (f"({_shown(x)})" if isinstance(x, tuple) else _shown(x) for x in value)
        return ",".join(parts)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def rebuilt(page: str) -> str:
    config, rows = mrfpn(1), ["| key | type | default | meaning |", "|-|-|-|-|"]
    meanings = dict(re.findall(r"(?m)^\| `([\w.]+)` \|.*\| (.+) \|$", _TABLE.findall(page)[0]))
    for key, value in flatten(config).items():
        section, _, name = key.rpartition(".")
        kind = (config[section] if section else config).get_type(name).__name__
        default = "unset" if value is None else f"`{_shown(value)}`"
        rows.append(f"| `{key}` | {kind.replace('object', 'any')} | {default} | {meanings[key]} |")
    return _TABLE.sub(lambda _: "\n".join(rows) + "\n", page)


if __name__ == "__main__":
    PAGE.write_text(rebuilt(PAGE.read_text()))
