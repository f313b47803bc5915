"""Compiled kernels on disk, shared between processes without a lock.

An entry is a SHA-256 of its body, then the body: the length of the compiler's log, the log and
the code object. It appears by rename, whole or not at all.
"""

import hashlib
import os
import struct
import warnings
from pathlib import Path

from twin8.backends.interface import CodeObject, Compiler
from twin8.common.files import user_directory, write_atomically

_ENTRY_VERSION = 1
_DIGEST_BYTES = hashlib.sha256().digest_size
_LOG_LENGTH = struct.Struct("<I")

_unwritable: set[Path] = set()


def directory() -> Path:
    return user_directory("TWIN8_CACHE_DIR", "XDG_CACHE_HOME", ".cache")


def compile_cached(compiler: Compiler, name: str, source: str) -> CodeObject:
    identity = repr((_ENTRY_VERSION, compiler.name, compiler.build, compiler.flags, source))
    path = directory() / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"
    code = _read(path)
    if code is None:
        code = compiler.compile(source)
        _write(path, code)
    return code


def is_writable() -> bool:
    nearest = next(path for path in (directory(), *directory().parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def warn_unwritable(error: OSError) -> None:
    if directory() not in _unwritable:
        _unwritable.add(directory())
        warnings.warn(
            f"twin8 cannot write its kernel cache in {directory()} ({error.strerror}), so each "
            "process will compile again. Set TWIN8_CACHE_DIR to a writable folder.",
            stacklevel=3,
        )


def _read(path: Path) -> CodeObject | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return None
    log_end = _LOG_LENGTH.size + _LOG_LENGTH.unpack_from(body)[0]
    return CodeObject(body[log_end:], body[_LOG_LENGTH.size : log_end].decode())


def _write(path: Path, code: CodeObject) -> None:
    log = code.log.encode()
    body = _LOG_LENGTH.pack(len(log)) + log + code.binary
    try:
        write_atomically(path, hashlib.sha256(body).digest() + body)
    except OSError as error:
        warn_unwritable(error)
