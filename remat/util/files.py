"""Reads paths as people type them, and writes a file whole or not at all."""

import os
import uuid
from pathlib import Path

from remat.errors import RematError


def path_of(given: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded, or raise a `RematError` if the text is no path."""
    text = os.fsdecode(given)
    if not text or "\0" in text:
        raise RematError(f"{text!r} is not a path.")
    if text.startswith("~"):
        home = os.path.expanduser(user := Path(text).parts[0])
        # An account such as `nobody` has a home that does not exist, and is not remat's to make.
        if home == user or (user != "~" and not os.path.isdir(home)):
            raise RematError(f"{user!r} names no user's home directory.")
    return Path(os.path.expanduser(text))


def write_atomically(path: Path, content: str | bytes) -> None:
    real = Path(os.path.realpath(path))  # A symbolic link stays a link, and its target is replaced.
    draft = real.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():
            raise RematError(f"cannot write {path}: it is not a regular file.")
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RematError(f"cannot write {path}: {error.strerror}.") from None
