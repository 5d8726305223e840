"""Keeps results that take long to work out on disk, for later processes. The ranks of a job may share a directory."""

import gzip
import hashlib
import os
import re
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import TypeVar

from remat.errors import RematError
from remat.util.files import write_atomically

LARGEST_ENTRY = 2**30  # This many bytes is far more than a model with a hundred layers needs.
MOST_BYTES = 2**30  # This limits all the files of a directory together.
# A file that is unused for this many seconds is deleted, since each new version of remat or of a model leaves its old
# entries behind.
LONGEST_UNUSED = 30 * 24 * 3600
# This matches an entry, or a draft that a killed process has left.
OWN_FILE = re.compile(r"[a-z-]+-[0-9a-f]{64}\.gz|\.[0-9a-f]{32}\.tmp")

T = TypeVar("T")


@dataclass(frozen=True)
class Store:
    directory: Path
    version: str  # This identifies the code that works the results out, and is part of every key.

    def result(
        self, kind: str, question: str, work: Callable[[], T], dump: Callable[[T], bytes], load: Callable[[bytes], T]
    ) -> T:
        """Return the result that is kept for a question, or else run `work` and keep its result."""
        if (result := self.read(kind, question, load)) is None:
            self.write(kind, question, dump(result := work()))
        return result

    def read(self, kind: str, question: str, load: Callable[[bytes], T]) -> T | None:
        """Return the result that is kept, or None. `load` has to raise `ValueError` for content that is not valid."""
        key, path = self._place(kind, question)
        # A file starts with its key, so a foreign one is noticed. gzip's checksum notices a damaged one.
        with suppress(OSError, EOFError, zlib.error, ValueError, UnpicklingError), gzip.open(path) as file:
            if file.read(len(key)) == key and len(content := file.read(LARGEST_ENTRY)) < LARGEST_ENTRY:
                with suppress(OSError):  # The directory may be read-only.
                    os.utime(path)
                return load(content)
        return None

    def write(self, kind: str, question: str, content: bytes) -> None:
        key, path = self._place(kind, question)
        try:
            write_atomically(path, gzip.compress(key + content, compresslevel=1))
        except RematError as error:
            # The file's name is left out, so that Python shows the warning only once.
            reason = str(error).rpartition(": ")[2]
            warnings.warn(f"The {kind} cannot be kept in {self.directory} for later runs: {reason}", stacklevel=1)
        else:
            self._prune()

    def _prune(self) -> None:
        """Delete the files that have long been unused, and the least recently used ones beyond the limit."""
        files = []
        for path in self.directory.glob("*"):
            with suppress(OSError):  # Another rank may be pruning too.
                if OWN_FILE.fullmatch(path.name):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
        total, oldest = 0, time.time() - LONGEST_UNUSED
        for used, size, path in sorted(files, reverse=True):
            if (total := total + size) > MOST_BYTES or used < oldest:
                with suppress(OSError):
                    path.unlink()

    def _place(self, kind: str, question: str) -> tuple[bytes, Path]:
        key = hashlib.sha256(f"{kind} {self.version} {question}".encode(errors="backslashreplace")).hexdigest()
        return key.encode(), self.directory / f"{kind.replace(' ', '-')}-{key}.gz"
