"""Reads pickles, and what `torch.save` wrote, without torch and without running any code that they name.

Each name in a pickle becomes an inert stand-in, which only notes what it was given. A torch file may use only the few
names that checkpoints need, and any other stops it.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.errors import InputError, one_line

_NUMPY_NAMES = ("dtype", "ndarray", "scalar", "_reconstruct", "_frombuffer")

TORCH_SUFFIXES = (".pt", ".pth", ".pt2")
ROUTES_FOR_TORCH = (
    "A torch file alone does not say how to run its network. Either export the network, as in "
    'torch.onnx.export(module, (example,), "agent.onnx"), and collect agent.onnx. Or write a function that loads it '
    "and returns rollpack.Network(module), and collect py:FILE.py:FUNCTION."
)
# Before torch 1.6, a file began with this number, as a pickle.
_OLD_FORMAT_MARK = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "FloatStorage": "f4",
    "DoubleStorage": "f8",
    "HalfStorage": "f2",
    "BFloat16Storage": "u2",
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class Inert:
    """A stand-in for something that a pickle names.

    A subclass stands for a class or function, and an instance for what calling that would have made.
    """

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: tuple[Any, ...] = ()  # The pickle appended these to it.

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *_: Any) -> "Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, _key: Any, _value: Any) -> None:
        """Drops an item that the pickle of a dict subclass sets, since none is needed."""

    def extend(self, items: Any) -> None:
        self.items = (*self.items, *items)


def _inert_class(module: str, name: str) -> type[Inert]:
    # Made anew each time, so that a pickle cannot alter anything that outlives it.
    return type("Inert", (Inert,), {"module": module, "name": name})


class InertUnpickler(pickle.Unpickler):
    """Loads a pickle with a stand-in for every class or function that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 pickles bytes as a call to this.
            return lambda text, _encoding: text.encode("latin-1")
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _inert_class("numpy", name)
        return self.stand_in(module, name)

    def stand_in(self, module: str, name: str) -> Any:
        return _inert_class(module, name)


def read_pickle(content: bytes) -> Any:
    return InertUnpickler(io.BytesIO(content)).load()


def as_array(value: Any) -> np.ndarray | None:
    """The numbers of a Python number or of a pickled NumPy array or scalar, or None for anything else."""
    if isinstance(value, int | float):
        return np.array(value)
    if not isinstance(value, Inert) or value.module != "numpy":
        return None
    try:
        if value.name == "scalar":
            kind, content = value.arguments
            shape, order = (), "C"
        elif value.name == "_frombuffer":
            content, kind, shape, order = value.arguments[:4]
        else:
            _, shape, kind, fortran, content = value.state
            order = "F" if fortran else "C"
        type_code, byte_order = kind.arguments[0], kind.state[1]
        dtype = np.dtype(str(type_code)).newbyteorder(byte_order)
        if dtype.kind not in "biuf":
            return None
        return np.frombuffer(content, dtype, math.prod(shape)).reshape(shape, order="F" if order == "F" else "C")
    except (TypeError, ValueError, AttributeError, IndexError):
        return None


class _Tensor(NamedTuple):
    """Where a tensor's numbers lie in a torch file."""

    storage_type: str
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(
    storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_rest: Any
) -> _Tensor:
    _, storage_type, key, *_ = storage
    return _Tensor(storage_type, key, offset, shape, strides)


class _ForbiddenNameError(Exception):
    """A torch file names something that no plain checkpoint needs."""


class _TorchUnpickler(InertUnpickler):
    """Loads the pickle in a torch file, and stops at any name that a plain checkpoint does not need."""

    def stand_in(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _rebuild_tensor
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGE_DTYPES:
            return name
        raise _ForbiddenNameError(f"{module}.{name}")

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.storage_types: dict[str, str] = {}

    def persistent_load(self, pid: Any) -> Any:
        _, storage_type, key, *rest = pid
        if len(rest) > 2 and rest[2] is not None:
            raise ValueError("a tensor lies in a view of a storage, as only torch before 0.4 wrote")
        self.storage_types[key] = storage_type
        return pid


def is_torch_archive(content: bytes) -> bool:
    """Whether `torch.save` wrote this, going by its list of entries."""
    try:
        names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    except Exception:  # A damaged archive can raise nearly anything.
        return False
    return any(name.partition("/")[2] == "data.pkl" for name in names)


def _read_archive(stream: io.BytesIO) -> tuple[Any, Callable[[str], bytes]]:
    """Returns the saved object, and a function that gives the bytes of a storage."""
    archive = zipfile.ZipFile(stream)
    prefix = archive.namelist()[0].partition("/")[0]
    root = _TorchUnpickler(io.BytesIO(archive.read(f"{prefix}/data.pkl"))).load()
    return root, lambda key: archive.read(f"{prefix}/data/{key}")


def _read_old_format(stream: io.BytesIO) -> tuple[Any, Callable[[str], bytes]]:
    """Reads a file from before torch 1.6, and returns the same as `_read_archive`.

    After the mark come four pickles: a version, facts about the machine, the object, and the keys of its storages.

    Then each storage follows, as a count and that many numbers.
    """
    _TorchUnpickler(stream).load()
    _TorchUnpickler(stream).load()
    unpickler = _TorchUnpickler(stream)
    root = unpickler.load()
    storages = {}
    for key in _TorchUnpickler(stream).load():
        size = (
            int.from_bytes(stream.read(8), "little") * np.dtype(_STORAGE_DTYPES[unpickler.storage_types[key]]).itemsize
        )
        storages[key] = stream.read(size)
        if len(storages[key]) < size:
            raise EOFError("it ends within a tensor")
    return root, storages.__getitem__


class TorchFile:
    """A file that `torch.save` wrote.

    `root` is the object that was saved. Its tensors stay unread until `arrays` is asked for them.
    """

    def __init__(self, content: bytes, path: Path) -> None:
        self._path = path
        refuse_lfs_pointer(content, path)
        if not content:
            raise InputError(f"{path} is empty. Copy it again, or choose another checkpoint.")
        try:
            stream = io.BytesIO(content)
            if content.startswith(b"PK"):
                self.root, self._read_storage = _read_archive(stream)
            elif content.startswith(b"\x80") and _TorchUnpickler(stream).load() == _OLD_FORMAT_MARK:
                self.root, self._read_storage = _read_old_format(stream)
            else:
                raise InputError(f"{path} is not a checkpoint that torch.save wrote.")
        except _ForbiddenNameError as error:
            raise InputError(
                f"{path} would run {error!s:.100} when loaded, so it was refused. If you trust it, save it again with "
                "only tensors and numbers."
            ) from None
        except InputError:
            raise
        except Exception as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(
            f"{self._path} is truncated or damaged ({one_line(error)}). Copy it again, or choose another checkpoint."
        )

    def arrays(self, state_dict: Any) -> dict[str, np.ndarray]:
        """The tensors of a state dict found under `root`."""
        try:
            return {str(name): self._array(tensor) for name, tensor in state_dict.items()}
        except Exception as error:
            raise self._damaged(error) from error

    def _array(self, tensor: _Tensor) -> np.ndarray:
        dtype = np.dtype("<" + _STORAGE_DTYPES[tensor.storage_type])
        storage = self._read_storage(tensor.key)
        if math.prod(tensor.shape) > max(len(storage), 2**20):
            raise ValueError("a tensor is larger than its storage")
        # The constructor checks that offset, shape and strides stay inside the buffer.
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        array = np.ndarray(tensor.shape, dtype, storage, tensor.offset * dtype.itemsize, strides).copy()
        if tensor.storage_type == "BFloat16Storage":  # NumPy lacks this type, which is the upper half of a float32.
            return (array.astype("<u4") << 16).view("<f4")
        return array
