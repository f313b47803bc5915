"""Takes out of error messages and logs what names the user or the machine."""

import contextlib
import getpass
import os
import pwd
import re
import socket
import sys
from pathlib import Path

import twin8
from twin8.backends import cache


def anonymous(text: str) -> str:
    if not text:
        return text
    private = _private_words()
    longest_first = "|".join(map(re.escape, sorted(private, key=len, reverse=True)))
    # An underscore ends a word too, as in torchinductor_alice.
    pattern = rf"(?:(?=/)|(?<![^\W_]))(?:{longest_first})(?![^\W_])"
    return re.sub(pattern, lambda found: private[found[0]], text)


def _private_words() -> dict[str, str]:
    """Each with what replaces it."""
    host = socket.gethostname()
    words = {host: "<host>", host.partition(".")[0]: "<host>"}
    folders = {
        sys.prefix: "<python>",
        str(Path(twin8.__file__).parent): "<twin8>",
        str(cache.directory()): "<cache>",
        os.path.expanduser("~"): "~",
    }
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        words[getpass.getuser()] = "<user>"
        account = pwd.getpwuid(os.getuid())
        words[account.pw_name], folders[account.pw_dir] = "<user>", "~"
    for folder, label in folders.items():
        words |= dict.fromkeys((folder, os.path.realpath(folder)), label)
    return {word: label for word, label in words.items() if word.strip("/")}
