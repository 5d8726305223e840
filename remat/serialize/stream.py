"""Walks through a JSON file that may be too large to parse at once, with a window of its text in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

LONGEST_ITEM = 10 * 2**20  # An item may have this many characters. An op that lists every value of a graph has fewer.
CHUNK = 2**21
SPACE = re.compile(r"[ \t\r\n]*")


class NotJsonError(Exception):
    """The text is not JSON. The message says what is wrong, and where."""


class Stream:
    def __init__(self, file: TextIO, start: int = 0) -> None:
        """Start reading at `start`, which is a `position` of an earlier stream of the same file."""
        self._file, self._decoder = file, json.JSONDecoder()
        self._window, self._at, self._dropped, self._ended = "", 0, 0, False
        while self._dropped < start and (skipped := file.read(min(CHUNK, start - self._dropped))):
            self._dropped += len(skipped)

    @property
    def position(self) -> int:
        return self._dropped + self._at

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            self._at = SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._window) - self._at > LONGEST_ITEM:
                return self._window[self._at : self._at + 1]
            chunk = self._file.read(CHUNK)
            self._window, self._dropped, self._at = self._window[self._at :] + chunk, self.position, 0
            self._ended = not chunk

    def item(self) -> Any:
        """Parse the next JSON value whole, and return it."""
        self.peek()
        try:
            value, self._at = self._decoder.raw_decode(self._window, self._at)
        except json.JSONDecodeError as error:
            if not self._ended and error.pos >= len(self._window) - len("false"):
                raise self._fault("an item is too long") from None
            self._at = error.pos
            raise self._fault(error.msg.removesuffix(" at")) from None
        except (RecursionError, ValueError):
            raise self._fault("an item is nested too deeply, or has too many digits") from None
        return value

    def entries(self, brackets: str) -> Iterator[None]:
        """Yield before each entry of an array or an object. The caller then reads that entry."""
        self._take(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._take("," + brackets[1]) == ",":
            yield

    def key(self) -> str:
        if self.peek() != '"':
            raise self._fault("expected a name in quotes")
        key: str = self.item()
        self._take(":")
        return key

    def finish(self) -> None:
        if self.peek():
            raise self._fault("more text follows")

    def _take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self._fault(f"expected {' or '.join(map(repr, expected))}")
        self._at += 1
        return found

    def _fault(self, what: str) -> NotJsonError:
        return NotJsonError(f"{what} at character {self.position + 1}")
