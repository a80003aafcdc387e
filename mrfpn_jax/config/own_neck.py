"""Putting a user's own neck into a config."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict, FieldReference

from mrfpn_jax.config.keys import as_tuples
from mrfpn_jax.config.parts import NECKS
from mrfpn_jax.errors import UserError, did_you_mean

# linen's own fields, and the one that `model.neck.width` fills.
_NOT_OPTIONS = ("parent", "name", "width")


def use_neck(config: ConfigDict, module: type, **options: Any) -> None:
    """Makes the linen module class `module` the neck, with a config key for each of its fields.

    `options` replace the fields' defaults.
    """
    if not (isinstance(module, type) and dataclasses.is_dataclass(module)):
        raise UserError(f"use_neck takes a linen module's class, not {type(module).__name__}.")
    if module.__name__ in NECKS:
        raise UserError(f"{module.__name__} is the name of a built-in neck. Rename the class.")
    fields = [f for f in dataclasses.fields(module) if f.name not in _NOT_OPTIONS]
    for name in options.keys() - {field.name for field in fields}:
        hint = did_you_mean(name, [field.name for field in fields])
        hint = "Set model.neck.width." if name == "width" else hint
        raise UserError(f"{module.__name__} has no option {name}. {hint}")
    keys = {}
    for field in fields:
        value = as_tuples(options.get(field.name, field.default))
        if is_storable(value):
            kind = float if field.type in (float, "float") else type(value)
            keys[field.name] = FieldReference(value, object if value is None else kind)
        elif field.name in options or field.default is field.default_factory:
            raise UserError(
                f"{module.__name__}.{field.name} needs a value that config.json can hold: "
                "a number, text, True, False, None or a tuple of those."
            )
    neck = config.model.neck
    neck.name, neck.module, neck.options = module.__name__, module, ConfigDict(keys).lock()


def is_storable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_storable, value))
    return value is None or isinstance(value, int | float | str)
