"""`summary`: a model's size, cost and speed, whole and by part."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from mrfpn_jax.commands.neck_probe import probe_neck
from mrfpn_jax.config.derived import LONG_RUN_MODEL
from mrfpn_jax.config.keys import fill_unset
from mrfpn_jax.data.canvases import canvases
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.sources import tfds
from mrfpn_jax.data.sources.formats import absolute_names
from mrfpn_jax.devices import Devices
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.detectors.pyramidal import Pyramidal
from mrfpn_jax.models.variables import initial_variables
from mrfpn_jax.weights.timm import default_conventions

_TIMED_RUNS = 20


def summary(config: ConfigDict, timed: bool) -> dict[str, Any]:
    if config.model.num_classes is None:
        config.model.num_classes = _class_count(config.data)
    # None of these changes a count or a time, so no download is needed.
    fill_unset(config, default_conventions(config.model.backbone) | LONG_RUN_MODEL)
    devices = Devices(config.train.precision)
    probe_neck(config)
    detector = build_detector(config, devices.dtype)
    size = max((canvas.shape for canvas in canvases(config.data.image_size)), key=math.prod)
    image = jax.ShapeDtypeStruct((1, *size, 3), devices.dtype)
    # Initialising runs each layer once, with no loop around the mask head.
    program, shapes = jax.make_jaxpr(detector.init, return_shape=True)(jax.random.key(0), image)
    flops = _multiply_adds(program.jaxpr)
    parts = {
        part: {
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(shapes["params"][part])),
            "flops": flops[part],
        }
        for part in dict.fromkeys([*flops, *shapes["params"]])
        if part in shapes["params"]
    }
    report = {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])),
        "flops": flops.total(),
        "image_size": list(size),
        "num_classes": config.model.num_classes,
        "parts": parts,
    }
    return report | _timings(detector, size, devices) if timed else report


def _class_count(data: ConfigDict) -> int:
    first, *_ = names = absolute_names(data.source)
    if all(name.startswith(first.split("/")[0]) and name.startswith(tfds.PREFIX) for name in names):
        return tfds.CLASS_COUNTS[tfds.dataset_name(first)]  # known without the data
    return len(Catalog.of(data).training_split(data).classes)


def _multiply_adds(jaxpr: Any, part: str | None = None) -> Counter[str]:
    """Those of convolutions and matrix products, by the detector's submodule."""
    counts: Counter[str] = Counter()
    for equation in jaxpr.eqns:
        scopes = str(equation.source_info.name_stack).split("/")
        # A submodule's scope has its name; the detector's own have its class's.
        owner = part or next((scope for scope in scopes if scope[:1].islower()), "")
        parameters = equation.params
        if equation.primitive.name == "dot_general":
            left = equation.invars[0].aval.shape
            depth = math.prod(left[axis] for axis in parameters["dimension_numbers"][0][0])
            counts[owner] += equation.outvars[0].aval.size * depth
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            filters = kernel.shape[parameters["dimension_numbers"].rhs_spec[0]]
            counts[owner] += equation.outvars[0].aval.size * kernel.size // filters
        # Of a primitive's lowerings, the last is the plain one.
        inner = (
            parameters.get("jaxpr")
            or parameters.get("call_jaxpr")
            or parameters.get("branches", [None])[-1]
        )
        if inner is not None:
            counts += _multiply_adds(getattr(inner, "jaxpr", inner), owner)
    return counts


def _timings(detector: Pyramidal, size: tuple[int, int], devices: Devices) -> dict[str, Any]:
    """One image on one device, with random weights. No score is too low, so NMS has work to do."""
    detector = detector.clone(min_score=0.0)

    def seconds(function: Callable[..., Any], *arguments: Any) -> float:
        compiled = jax.jit(function, compiler_options=devices.compiler_options)
        arguments, times = jax.device_put(arguments), []
        with devices.reusing_memory():
            for _ in range(1 + _TIMED_RUNS):
                started = time.perf_counter()
                jax.block_until_ready(compiled(*arguments))
                times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    variables = initial_variables(detector, seed=0)
    backbone, neck = (
        {key: tree[part] for key, tree in variables.items() if part in tree}
        for part in ("backbone", "neck")
    )
    image = np.random.default_rng(0).integers(0, 256, (1, *size, 3), np.uint8)
    pyramid = jax.jit(detector.backbone.apply)(backbone, (image / 255).astype(devices.dtype))
    whole = seconds(
        lambda *inputs: detector.apply(*inputs, method="detect"), variables, image, np.array([size])
    )
    return {
        "device": f"{devices.kind}, {devices.dtype.name}",
        "fps": 1 / whole,
        "neck_seconds": seconds(lambda *x: detector.neck.apply(*x, False), neck, pyramid),
    }
