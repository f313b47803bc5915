"""Where twin8 keeps files, and how it writes them."""

import contextlib
import os
import uuid
from pathlib import Path


def user_directory(override: str, xdg_variable: str, xdg_default: str) -> Path:
    """The folder that the variable `override` names, or twin8's in an XDG base directory."""
    if chosen := os.environ.get(override):
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get(xdg_variable) or os.path.expanduser(f"~/{xdg_default}")
    return Path(base).absolute() / "twin8"


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whatever happens to this process or the disk."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))  # nor a link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
