"""Reads graph files item by item, and stops at the first invalid one.

Parsed at once, a damaged file takes hundreds of times its size. Here at most one tiling is in memory at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from sys import getsizeof
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from remat.errors import RematError
from remat.serialize import schema
from remat.serialize.schema import GraphOutline, PlanRecord, Record, TilingRecord
from remat.serialize.stream import NotJsonError, Stream
from remat.util.units import size_text

# Parsed text and numbers may take this much. The largest tiling of a real model takes about a third of it.
MOST_HELD_BYTES = 2**30
NUMBER_BYTES = 40  # An integer and the pointer to it take this much.
MOST_FIELDS = len(schema.OpRecord.model_fields)
Model = TypeVar("Model", bound=Record)
Place = tuple[str | int, ...]


def read(path: Path, model: type[Model]) -> Model:
    with _reader(path) as reader:
        record = reader.record(model, ())
        reader.stream.finish()
        return record


def read_tiling(path: Path, outline: GraphOutline, number: int) -> TilingRecord:
    with _reader(path, outline.tilings[number]) as reader:
        return reader.record(TilingRecord, ("tilings", number))


@contextmanager
def _reader(path: Path, start: int = 0) -> Iterator["_FileReader"]:
    try:
        if path.stat().st_size > schema.MOST_FILE_BYTES:
            raise RematError(f"{path} is over the limit of {size_text(schema.MOST_FILE_BYTES)} for a graph file.")
        if not path.is_file():
            raise RematError(f"{path} is not a regular file.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield _FileReader(path, Stream(file, start), has_format=start > 0)
    except OSError as error:
        raise RematError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise RematError(f"{path} is not a graph file: it is not UTF-8 text.") from None
    except NotJsonError as error:
        raise RematError(f"{path} is truncated, or is not JSON: {error}.") from None


@cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    is_record = isinstance(annotation, type) and issubclass(annotation, Record)  # A record brings its own config.
    return TypeAdapter(annotation, config=None if is_record else Record.model_config).validate_python


class _FileReader:
    def __init__(self, path: Path, stream: Stream, has_format: bool) -> None:
        self.path, self.stream, self.has_format, self.held_bytes = path, stream, has_format, 0

    def record(self, model: type[Model], place: Place) -> Model:
        if self.stream.peek() == "[" or (place and self.stream.peek() not in ("{", "")):
            raise self._fault(place, "Input should be an object")
        fields: dict[str, Any] = {}
        for _ in self.stream.entries("{}"):
            name = self.stream.key()
            if name in fields or name not in model.model_fields:
                raise self._fault((*place, name), "Field is repeated" if name in fields else "Field is unknown")
            fields[name] = self._field(model.model_fields[name], (*place, name))
        record: Model = self._validated(model.model_validate, fields, place)
        return record

    def _field(self, field: FieldInfo, place: Place) -> Any:
        kind: Any = field.annotation
        if kind is PlanRecord:
            return self.record(PlanRecord, place)
        if (container := get_origin(kind)) in (list, tuple):
            return container(self._items(field, place))
        value = self._item(place)
        if place == ("version",) and self.has_format and type(value) is int and value > schema.VERSION:
            known = f"this remat reads up to {schema.VERSION}"
            raise RematError(f"{self.path} is of version {value}, and {known}. Upgrade remat.")
        value = self._validated(_validator(Annotated[kind, field]), value, place)
        self.has_format |= place == ("format",)
        return value

    def _items(self, field: FieldInfo, place: Place) -> Iterator[Any]:
        if self.stream.peek() not in ("[", ""):
            raise self._fault(place, "Input should be an array")
        most = next(limit.max_length for limit in field.metadata if hasattr(limit, "max_length"))
        validate = _validator(kind := get_args(field.annotation)[0])
        for index, _ in enumerate(self.stream.entries("[]")):
            if index == most:
                raise self._fault(place, f"Array should have at most {most} items")
            at = (*place, index)
            if place == ("tilings",):
                yield self._checked_tiling(at)
            else:
                yield self.record(kind, at) if kind is PlanRecord else self._validated(validate, self._item(at), at)

    def _checked_tiling(self, place: Place) -> int:
        """Check a tiling, drop it, and return its position in the text, from which it can be read again."""
        start, held = self.stream.position, self.held_bytes
        self.record(TilingRecord, place)
        self.held_bytes = held
        return start

    def _item(self, place: Place) -> Any:
        item = self.stream.item()
        if type(item) is dict:
            # Pydantic makes an error for every unknown field, so only the first fields are passed on. No record has
            # this many, so if any are cut off, an unknown one is among those that remain.
            item = {name: self._held(value) for name, value in islice(item.items(), MOST_FIELDS + 1)}
        else:
            item = self._held(item)
        if self.held_bytes > MOST_HELD_BYTES:
            raise self._fault(place, f"its text and numbers take over {size_text(MOST_HELD_BYTES)} of memory")
        return item

    def _held(self, value: Any) -> Any:
        """Count a value's memory and return it. An array becomes a tuple, since the schema is strict."""
        if type(value) is list:
            self.held_bytes += NUMBER_BYTES * len(value)
            return tuple(value)
        self.held_bytes += getsizeof(value)
        return value

    def _validated(self, validate: Callable[[Any], Any], value: Any, place: Place) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        raise self._fault((*place, *fault["loc"]), fault["msg"].removeprefix("Value error, "))

    def _fault(self, place: Place, message: str) -> RematError:
        what = "is damaged" if self.has_format else "is not a graph file, as the `capture` option writes them"
        where = ".".join(str(part)[:80] for part in place)
        return RematError(f"{self.path} {what}: {where + ': ' if where else ''}{message}.")
