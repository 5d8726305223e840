"""Writes a file whole or not at all."""

import uuid
from pathlib import Path

from remat.errors import RematError


def write_atomically(path: Path, text: str) -> None:
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RematError(f"cannot write {path}: {error.strerror}.") from None
