"""Compiled binaries on disk: private to the user, checked when read, and bounded in size."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

MAX_BYTES = 512 * 2**20
_DIGEST_BYTES = 32


def folder() -> Path | None:
    """The cache's folder, or `None` if there is no safe one."""
    return _private_folder(os.environ.get("NEURALODE_CACHE_DIR", ""))


@cache
def _private_folder(chosen: str) -> Path | None:
    try:
        path = Path(chosen) if chosen else _default_folder()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = path.stat()
    except (OSError, ImportError) as error:
        _warn(f"The cache of compiled code cannot be opened ({error})")
        return None
    if hasattr(os, "getuid") and (facts.st_uid != os.getuid() or facts.st_mode & 0o022):
        _warn(f"Other users can write to {path}, so it is not used as the cache of compiled code")
        return None
    return path


def _default_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("neuralode")


@cache
def _warn(problem: str) -> None:
    warnings.warn(
        f"{problem}. Each process will compile afresh; set NEURALODE_CACHE_DIR to a folder of "
        "your own to avoid that.",
        RuntimeWarning,
        stacklevel=2,
    )


def key(*parts: str) -> str:
    """The name of the entry that depends on exactly these texts."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def read(name: str) -> bytes | None:
    """An entry's contents, or `None` if it is missing or damaged."""
    if (root := folder()) is None:
        return None
    path = root / f"{name}.entry"
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    contents = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(name, contents):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction takes the least recently used
    return contents


def write(name: str, contents: bytes) -> None:
    """Publish an entry by renaming, so that no reader sees half of it."""
    if (root := folder()) is None:
        return
    draft = None
    try:
        descriptor, draft = tempfile.mkstemp(dir=root, suffix=".entry")
        with os.fdopen(descriptor, "wb") as file:
            file.write(_digest(name, contents) + contents)
        os.replace(draft, root / f"{name}.entry")
    except OSError as error:
        if read(name) is None:  # Windows replaces no file that another process is reading
            _warn(f"The cache of compiled code in {root} cannot be written ({error.strerror})")
        if draft is not None:
            with contextlib.suppress(OSError):
                os.unlink(draft)
    else:
        _evict(root)


def _evict(root: Path) -> None:
    entries = []
    for entry in os.scandir(root):
        with contextlib.suppress(OSError):  # another process may be evicting too
            if entry.name.endswith(".entry"):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        excess -= size
        with contextlib.suppress(OSError):
            os.unlink(path)
