"""PyTorch's two file formats, read without PyTorch and without running the file's code.

Only the few globals that rebuild tensors are resolved. Every other global becomes an inert stub.
"""

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


def load(path: Path) -> Any:
    """Returns what `torch.save` wrote, with tensors as arrays. Raises ValueError for a corrupt file."""
    try:
        # In memory, a read with a corrupt length is truncated instead of allocating that length.
        data = path.read_bytes()
        return (_load_zip if data.startswith(b"PK") else _load_legacy)(io.BytesIO(data), len(data))
    except OSError:
        raise
    except Exception as error:  # a corrupt pickle can raise almost anything
        raise ValueError(str(error) or type(error).__name__) from error


def _load_zip(file: BinaryIO, file_size: int) -> Any:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > 4 * file_size:
            raise ValueError("its uncompressed size exceeds 4 times its file size")
        pickle_name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        unpickler = _Unpickler(io.BytesIO(archive.read(pickle_name)), 4 * file_size)
        saved = unpickler.load()
        for key, storage in unpickler.storages.items():
            data = archive.read(f"{pickle_name.removesuffix('.pkl')}/{key}")
            storage[:] = np.frombuffer(data, storage.dtype, storage.size)
    return saved


def _load_legacy(file: BinaryIO, file_size: int) -> Any:
    """Reads five pickles (magic, version, system, contents, storage keys), then the storages."""
    if _Unpickler(file, 0).load() != _LEGACY_MAGIC:
        raise ValueError("it is not a PyTorch file")
    _Unpickler(file, 0).load()
    _Unpickler(file, 0).load()
    unpickler = _Unpickler(file, file_size)
    saved = unpickler.load()
    keys = _Unpickler(file, 0).load()
    if set(keys) != set(unpickler.storages):
        raise ValueError("its storages do not match its tensors")
    for key in keys:
        storage = unpickler.storages[key]
        file.read(8)  # the length, which the pickle already contained
        storage[:] = np.frombuffer(file.read(storage.nbytes), storage.dtype, storage.size)
    return saved


class _Unpickler(pickle.Unpickler):
    """Creates tensors as views of zeroed storages, which the caller then fills."""

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        # The unpickler allocates as much as a length or a memo index requests.
        start = file.tell()
        for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if opcode.name.endswith("PUT") and int(argument or 0) > opcode_index:
                raise ValueError("its pickle's memo index skips far ahead")
        file.seek(start)
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, np.ndarray] = {}
        self.remaining_bytes = max_bytes

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return np.dtype(_STORAGES[name]).name
        # Fresh objects, so that a file cannot leave attributes on anything that outlives it.
        allowed: dict[tuple[str, str], Callable[..., Any]] = {
            ("collections", "OrderedDict"): type("Mapping", (dict,), {}),
            ("torch._utils", "_rebuild_tensor_v2"): lambda *args: _create_view(*args[:4]),
            ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
        }
        return allowed.get((module, name)) or type("Stub", (_Stub,), {})

    def persistent_load(self, persistent_id: Any) -> Any:
        record_type, type_name, key, _, count = persistent_id[:5]
        if record_type != "storage" or not isinstance(type_name, str):
            raise ValueError("it contains an unsupported tensor type")
        if key not in self.storages:
            dtype = {np.dtype(t).name: np.dtype(t) for t in _STORAGES.values()}[type_name]
            self.remaining_bytes -= count * dtype.itemsize
            if self.remaining_bytes < 0 or count < 0:
                raise ValueError("it is shorter than its tensors")
            self.storages[key] = np.zeros(count, dtype)
        return self.storages[key]


def _create_view(
    storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    last_index = offset + sum(
        (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
    )
    is_out_of_bounds = math.prod(shape) and (
        last_index >= storage.size or math.prod(shape) > storage.size
    )
    if storage.ndim != 1 or min(offset, *shape, *strides, 0) < 0 or is_out_of_bounds:
        raise ValueError("a tensor extends outside its storage")
    # This constructor checks the bounds again, against the real buffer.
    item_size = storage.itemsize
    buffer = storage.view(np.uint8)
    return np.ndarray(
        shape, storage.dtype, buffer, offset * item_size, [s * item_size for s in strides]
    )


class _Stub:
    """Accepts every operation that a pickle can apply to an object, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Stub":
        return _Stub()

    __setstate__ = __setitem__ = append = extend = add = __call__
