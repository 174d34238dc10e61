"""Trees in files: a versioned `.npz` that holds no pickle. docs/training.md gives the format."""

import contextlib
import dataclasses
import io
import json
import math
import os
import sys
import types
import warnings
import zipfile
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np

from neuralode.errors import user_stacklevel
from neuralode.problems.dense_solutions import DenseSolution
from neuralode.tracing.devices import to_host
from neuralode.tracing.trees import Tree

FORMAT, VERSION = "neuralode", 1
MAX_BYTES = 2**32
MAX_MANIFEST_BYTES = 2**24
MAX_DEPTH = 64
_ARRAY_KINDS = "biufcSUMm"
_PLAIN = (type(None), bool, int, float, str)

# A file names a class by its module. One that has moved keeps the name under which it was first
# stored, so that it has one name in all files, however often it moves.
_STORED_AS = {
    "neuralode.problems.definitions:EnsembleProblem": "neuralode.solving.problems:EnsembleProblem",
    "neuralode.problems.definitions:Event": "neuralode.solving.events:Event",
    "neuralode.problems.definitions:ODEProblem": "neuralode.solving.problems:ODEProblem",
    "neuralode.problems.definitions:TimedEvent": "neuralode.solving.events:TimedEvent",
    "neuralode.problems.solution:Rows": "neuralode.solving.solution:Rows",
    "neuralode.problems.solution:Solution": "neuralode.solving.solution:Solution",
    "neuralode.problems.solution:Stats": "neuralode.solving.solution:Stats",
    "neuralode.solvers.integrate.entries:Log": "neuralode.solvers.loop:Log",
}
_FOUND_AT = {stored: current for current, stored in _STORED_AS.items()}

Path = str | os.PathLike[str]


def save(path: Path, tree: Tree) -> None:
    """Write a tree of arrays, numbers and strings to exactly `path`.

    The file appears whole or not at all: an earlier one survives a crash or a full disk.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"The path comes first: save(path, tree). Got a {type(path).__name__}.")
    arrays: dict[str, np.ndarray] = {}
    root = _encode(tree, arrays, 0)
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "tree": root}).encode()
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise ValueError("The tree has too many leaves to save. Turn long lists into arrays.")
    arrays["manifest"] = np.frombuffer(manifest, np.uint8)
    target = os.path.realpath(path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    temporary = f"{target}.{os.urandom(4).hex()}.partial"
    try:
        with open(temporary, "xb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


def _renamed(table: dict[str, str], module: str, name: str) -> tuple[str, str]:
    found = table.get(f"{module}:{name}")
    if found is not None:
        module, name = found.split(":")
    return module, name


def _is_class(thing: object) -> TypeGuard[type]:
    """`isinstance` would read `__class__`, which may run code."""
    return issubclass(type(thing), type)


def _field_names(kind: type) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields) if issubclass(kind, tuple) and hasattr(kind, "_fields") else None


def _encode(node: Tree, arrays: dict[str, np.ndarray], depth: int) -> object:
    def encode(child: Tree) -> object:
        return _encode(child, arrays, depth + 1)

    kind = type(node)
    if depth > MAX_DEPTH:
        raise ValueError(f"The tree is more than {MAX_DEPTH} levels deep, or contains itself.")
    if kind in _PLAIN:
        return node
    if type(node) is complex:
        return {"complex": [node.real, node.imag]}
    if (names := _field_names(kind)) is not None:
        fields = {name: encode(getattr(node, name)) for name in names}
        return {"record": [*_renamed(_STORED_AS, kind.__module__, kind.__qualname__), fields]}
    if isinstance(node, dict):
        return {"dict": [[encode(_plain_key(key)), encode(value)] for key, value in node.items()]}
    if isinstance(node, (list, tuple)):
        return {"list" if isinstance(node, list) else "tuple": [encode(child) for child in node]}
    if kind is DenseSolution:
        raise TypeError("A Solution can be saved only if it was solved with saveat.")
    array = np.asarray(to_host(node)) if hasattr(kind, "__array__") else None
    if array is None or array.dtype.kind not in _ARRAY_KINDS or np.ma.isMaskedArray(node):
        raise TypeError(
            f"A {kind.__name__} cannot be saved{'' if array is None else f' ({array.dtype})'}. "
            "A file holds arrays, numbers and strings in dicts, lists, tuples and dataclasses."
        )
    name = f"leaf{len(arrays)}"
    arrays[name] = array
    return {"scalar" if isinstance(node, np.generic) else "array": name}


def load(path: Path, *, classes: Iterable[type] = (), max_bytes: int = MAX_BYTES) -> Any:
    """Read what `save` wrote, with NumPy arrays as leaves. Nothing is imported or executed.

    A dataclass or named tuple is rebuilt if its class is among `classes` or in a module that is
    already imported. Otherwise it comes back as a dict, with a warning.
    """
    size = os.path.getsize(path)
    if size > max_bytes:
        raise ValueError(f"{path} has {size:,} bytes. To read it, raise max_bytes above that.")
    with open(path, "rb") as file:
        try:
            reader = _Reader(zipfile.ZipFile(file), size, classes)
            tree = reader.tree()
        except MemoryError:
            raise
        except Exception as error:  # damaged bytes make zipfile, NumPy and json raise many kinds
            raise ValueError(f"{path} cannot be loaded: {error}") from error
    if reader.missing:
        warnings.warn(
            f"{', '.join(sorted(reader.missing))} in {path} came back as a dict, since no such "
            "class with the same fields is imported. Import it first, or pass classes=[...].",
            stacklevel=user_stacklevel(),
        )
    return tree


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, size: int, classes: Iterable[type]) -> None:
        self._archive, self._classes = archive, list(classes)
        self._unread = {entry.filename: entry for entry in archive.infolist()}
        self.missing: set[str] = set()
        # With each entry stored as it is and read once, memory is bounded by the file's size.
        entries = self._unread.values()
        if "manifest.npy" not in self._unread:
            raise ValueError("it was not written by neuralode.save. Try numpy.load.")
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise ValueError("it is compressed, which neuralode.save never does.")
        if sum(max(entry.file_size, entry.compress_size) for entry in entries) > size:
            raise ValueError("its entries claim more bytes than it has.")
        if self._unread["manifest.npy"].file_size > MAX_MANIFEST_BYTES + 4096:
            raise ValueError(f"its manifest is larger than {MAX_MANIFEST_BYTES:,} bytes.")

    def tree(self) -> Tree:
        manifest = json.loads(self._array("manifest").tobytes())
        if manifest["format"] != FORMAT:
            raise ValueError("it was not written by neuralode.save.")
        if manifest["version"] != VERSION:
            raise ValueError(
                f"it has format version {manifest['version']}, and this neuralode reads "
                f"version {VERSION}. Upgrade neuralode."
            )
        return self._decode(manifest["tree"], 0)

    def _array(self, name: str) -> np.ndarray:
        if f"{name}.npy" not in self._unread:
            raise ValueError(f"the array {name!r} is missing, or is used twice.")
        data = self._archive.read(self._unread.pop(f"{name}.npy"))
        stream = io.BytesIO(data)
        np.lib.format.read_magic(stream)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in _ARRAY_KINDS:
            raise ValueError(f"the array {name!r} has dtype {dtype}, which is not allowed.")
        if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
            raise ValueError(f"the array {name!r} does not have the size that it claims.")
        flat = np.frombuffer(data, dtype, offset=stream.tell())
        return flat.reshape(shape, order="F" if fortran else "C").copy(order="K")

    def _decode(self, node: object, depth: int) -> Tree:
        def decode(child: object) -> Tree:
            return self._decode(child, depth + 1)

        if depth > MAX_DEPTH:
            raise ValueError(f"its tree is more than {MAX_DEPTH} levels deep.")
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"complex": [float(real), float(imaginary)]}:
                return complex(real, imaginary)
            case {"array": str(name)}:
                return self._array(name)
            case {"scalar": str(name)}:
                return self._array(name)[()]
            case {"list": list(children)}:
                return [decode(child) for child in children]
            case {"tuple": list(children)}:
                return tuple(decode(child) for child in children)
            case {"dict": list(pairs)}:
                return {_plain_key(decode(key)): decode(value) for key, value in pairs}
            case {"record": [str(module), str(name), dict(fields)]}:
                return self._record(module, name, {k: decode(v) for k, v in fields.items()})
        raise ValueError("its manifest is damaged.")

    def _record(self, module: str, name: str, fields: dict[str, Tree]) -> Tree:
        offered = [kind for kind in self._classes if kind.__name__ == name.rpartition(".")[2]]
        for kind in [*offered, _already_imported(*_renamed(_FOUND_AT, module, name))]:
            if not _is_class(kind):
                continue
            values = _with_later_fields(kind, fields) if module.startswith("neuralode.") else fields
            if _field_names(kind) == list(values) and _is_inert(kind, values):
                if issubclass(kind, tuple):
                    return tuple.__new__(kind, values.values())
                instance = object.__new__(kind)
                for field, value in values.items():
                    object.__setattr__(instance, field, value)
                return instance
        self.missing.add(f"{module}.{name}")
        return fields


def _with_later_fields(kind: type, stored: dict[str, Tree]) -> dict[str, Tree]:
    """The stored fields, and the defaults of those that a dataclass of ours has gained since."""
    if not dataclasses.is_dataclass(kind):
        return stored
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    values = defaults | stored
    return {name: value for name, value in values.items() if value is not dataclasses.MISSING}


def _plain_key(key: object) -> object:
    """`key`, unless hashing it would run a class's own code."""
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if type(key) not in (*_PLAIN, complex) and not isinstance(key, np.generic):
        raise ValueError(
            f"A dict's keys must be strings, numbers or tuples, not {type(key).__name__}."
        )
    return key


def _already_imported(module: str, name: str) -> object:
    """Looked up in namespaces alone: an attribute access could make a module import another."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        if not issubclass(type(found), (type, types.ModuleType)):
            return None
        owner = type if issubclass(type(found), type) else object
        found = owner.__getattribute__(found, "__dict__").get(part)
    return found


def _is_inert(kind: type, fields: Iterable[str]) -> bool:
    """Whether filling and dropping an instance runs none of the class's code."""
    if hasattr(kind, "__del__"):
        return False
    members = (vars(base).get(field) for base in kind.__mro__ for field in fields)
    return issubclass(kind, tuple) or not any(
        hasattr(type(member), "__set__") and type(member) is not types.MemberDescriptorType
        for member in members
    )
