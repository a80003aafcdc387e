"""HTML pages from `templates/`, with no script and nothing to fetch. Users' text is escaped."""

import base64
from typing import Any

import jinja2

from mrfpn_jax.prediction.drawing import class_colour


def render_page(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mrfpn_jax"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": "{:,}".format,
        "figure": lambda value: "-" if value is None else f"{value:.3f}",
        "total": lambda counts: sum(counts.values()),
        "rgb": lambda colour: "rgb({},{},{})".format(*colour),
        "class_colour": class_colour,
        "data_url": lambda p: "data:image/jpeg;base64," + base64.b64encode(p.jpeg()).decode(),
    }
    return environment.get_template(template).render(values).encode(errors="backslashreplace")
