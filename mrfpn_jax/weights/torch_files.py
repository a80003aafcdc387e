"""PyTorch's two file formats, read without PyTorch and without running code from the file."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

_DTYPES: dict[str, Any] = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": ml_dtypes.bfloat16,
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class Stored(NamedTuple):
    """A tensor's place in a storage, in elements."""

    storage: tuple[str, str]  # its key, and the name of its type
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Ignored:
    """Stands in for any class or function that a file names, such as a scheduler or a config."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return name.removesuffix("Storage")
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *layout: Stored(*layout[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type("Ignored", (_Ignored,), {})  # a new one, since a pickle can alter a class

    def persistent_load(self, saved: Any) -> tuple[str, str]:
        _, kind, key, *_ = saved
        self.types[key] = kind
        return key, kind


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Its state dict; of a training checkpoint, the averaged one if there is one."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            state = _state_dict(_Unpickler(archive.open(index)).load())
            folder, keys = index.removesuffix(".pkl"), {x.storage[0] for x in state.values()}
            storages = {key: archive.read(f"{folder}/{key}") for key in keys}
    else:
        with path.open("rb") as file:
            state, storages = _read_legacy(file)
    return {name: _array(tensor, storages[tensor.storage[0]]) for name, tensor in state.items()}


def _read_legacy(file: IO[bytes]) -> tuple[dict[str, Stored], dict[str, bytes]]:
    """Five pickles, and then each storage after its length."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("not a PyTorch file")
    for _ in ("protocol", "system"):
        _Unpickler(file).load()
    state, storages = _state_dict((contents := _Unpickler(file)).load()), {}
    for key in _Unpickler(file).load():
        length = int.from_bytes(file.read(8), "little")
        storages[key] = file.read(length * np.dtype(_DTYPES[contents.types[key]]).itemsize)
    return state, storages


def _state_dict(saved: Any) -> dict[str, Stored]:
    for key in ("state_dict_ema", "state_dict", "model_state_dict", "model"):
        if isinstance(saved, dict) and saved.get(key):
            return _state_dict(saved[key])
    if not isinstance(saved, dict) or not any(isinstance(x, Stored) for x in saved.values()):
        raise ValueError("it holds no state dict")
    return {name: tensor for name, tensor in saved.items() if isinstance(tensor, Stored)}


def _array(tensor: Stored, storage: bytes) -> np.ndarray:
    dtype = np.dtype(_DTYPES[tensor.storage[1]])
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    # NumPy checks that the view lies within the buffer.
    view = np.ndarray(tensor.shape, dtype, storage, tensor.offset * dtype.itemsize, strides)
    if view.nbytes > len(storage):
        raise ValueError("a tensor is larger than its storage")
    return view.astype(np.float32, order="C")
