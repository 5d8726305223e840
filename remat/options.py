"""Checks the backend's options, and brings each into one form."""

import os
import re
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationError,
)

from remat.errors import OptionError, RematError
from remat.plan.budget import Budget
from remat.util.files import path_of

PLANNING_OPTIONS = ("budget", "keep", "recompute", "pure", "tile")
# A float counts as bytes only from this size. 6e9 is plainly bytes, but 40.0 may be a percentage, and 512.0 megabytes.
SMALLEST_FLOAT_OF_BYTES = 1e5
MOST_BYTES = 2**100  # A graph file can record no larger budget.
BUDGET = re.compile(r"([\d_.]+(?:e[+-]?\d+)?)\s*(?:(%)|([kmgtp]i?b?|b)(\s+total)?)?")
SWITCHES = ("none", "off", "true", "false")  # Someone who types one of these does not mean a directory.


def parse_budget(given: object) -> Budget:
    if isinstance(given, Budget):
        return given
    if isinstance(given, str):
        return _parse_text(given.strip().lower())
    if isinstance(given, Integral) and not isinstance(given, bool):
        return _in_bytes(int(given))
    if isinstance(given, Real) and not isinstance(given, bool):
        if 0 < (number := float(given)) <= 1:
            return Budget("share", number)
        if number >= SMALLEST_FLOAT_OF_BYTES:
            return _in_bytes(number)
        if number > 1:
            raise OptionError("Give it a unit, or a percent sign.")
    raise ValueError("not a budget")


def _in_bytes(amount: float, total: bool = False) -> Budget:
    if not 0 <= amount <= MOST_BYTES:
        raise ValueError("not a size")
    return Budget("total" if total else "bytes", int(amount))


def _parse_text(text: str) -> Budget:
    if text in ("min", "auto"):
        return Budget("min" if text == "min" else "auto")
    if "," in text:
        raise OptionError("A comma could mark decimals or thousands: write 1.5, 1500 or 1_500.")
    if not (match := BUDGET.fullmatch(text)):
        raise ValueError("not a budget")
    number, share, unit, total = match.groups()
    if share:
        if not 0 < float(number) <= 100:
            raise ValueError("not a share")
        return Budget("share", float(number) / 100)
    if unit:
        scale = TypeAdapter(ByteSize).validate_python(f"1{unit.removesuffix('b')}b")
        return _in_bytes(float(number) * scale, bool(total))
    return parse_budget(float(number) if "." in number or "e" in number else int(number))


def _tidy(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


def _listed(given: object) -> object:
    return () if given is None else (given,) if isinstance(given, str) else given


def _directory(given: object) -> Path | None:
    if given is None or given is False:
        return None
    if not isinstance(given, str | os.PathLike):
        raise ValueError("not a path")
    if (word := _tidy(given)) in SWITCHES:
        raise OptionError(f"Leave the option out to turn it off, or write './{word}' for a directory of that name.")
    try:
        return path_of(given.strip() if isinstance(given, str) else given).absolute()
    except RematError as error:
        raise OptionError(f"Here, {error}") from None


def _destination(given: object) -> Literal["host"] | Path | None:
    # "cpu" is what other libraries call the host, in words or as a torch.device.
    is_host = not isinstance(given, os.PathLike) and _tidy(str(given)) in ("host", "cpu")
    return "host" if is_host else _directory(given)


Names = Annotated[
    tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...], BeforeValidator(_listed)
]
PATTERNS = 'glob patterns over op names and module paths, such as ["*.mlp", "aten.mm"]'


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    budget: Annotated[Budget, PlainValidator(parse_budget)] = Field(
        default=Budget("auto"),
        description='bytes (an int, "6GiB", "6.5 GB"), a share (a float in (0, 1], "40%"), "min", "auto" '
        'or the size of a device ("24GiB total")',
    )
    compiler: Annotated[Literal["inductor", "eager"], BeforeValidator(_tidy)] = Field(
        default="inductor", description='"inductor" or "eager"'
    )
    keep: Names = Field(default=(), description=PATTERNS)
    recompute: Names = Field(default=(), description=PATTERNS)
    pure: Names = Field(default=(), description='names of custom ops, such as ["mylib::swiglu"]')
    tile: bool = Field(default=True, description="True or False")
    lazy_outputs: bool = Field(default=False, description="True or False")
    progress: bool = Field(default=True, description="True or False")
    offload: Annotated[Literal["host"] | Path | None, PlainValidator(_destination)] = Field(
        default=None, description='"host" (or "cpu") or a directory'
    )
    capture: Annotated[Path | None, PlainValidator(_directory)] = Field(default=None, description="a directory")
    mode: Annotated[
        Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] | None,
        BeforeValidator(_tidy),
    ] = Field(default=None, description='"default", "reduce-overhead", "max-autotune" or "max-autotune-no-cudagraphs"')
    inductor: dict[str, Any] = Field(default={}, description="a dict of Inductor's options")


def parse_options(given: Mapping[str, Any], accepted: tuple[str, ...] = tuple(Options.model_fields)) -> Options:
    for name in given:
        if name not in accepted:
            raise OptionError(f"unknown option {name!r}. The options are {', '.join(accepted)}.")
    try:
        options = Options(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        name, cause = str(fault["loc"][0]), fault.get("ctx", {}).get("error")
        takes, advice = Options.model_fields[name].description, f" {cause}" if isinstance(cause, OptionError) else ""
        raise OptionError(f"option {name!r} cannot be {given[name]!r}. It takes {takes}.{advice}") from None
    if options.compiler == "eager" and (options.inductor or options.mode not in (None, "default")):
        raise OptionError("'mode' and 'inductor' are passed to Inductor, so they cannot go with compiler='eager'.")
    return options
