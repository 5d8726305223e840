"""The options of the backend, checked and in one form."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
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

from remat.errors import OptionError
from remat.plan.budget import Budget

PLANNING_OPTIONS = ("budget", "keep", "recompute", "pure", "tile")
SMALLEST_FLOAT_OF_BYTES = 2**20  # 6e9 is plainly bytes; 40.0 may be a percentage


def parse_budget(given: object) -> Budget:
    if isinstance(given, Budget):
        return given
    if isinstance(given, str):
        return _parse_text(given.strip().lower())
    if isinstance(given, float) and 0 < given <= 1:
        return Budget("share", given)
    if isinstance(given, float) and SMALLEST_FLOAT_OF_BYTES <= given < float("inf"):
        return Budget("bytes", int(given))
    if isinstance(given, int) and not isinstance(given, bool) and given >= 0:
        return Budget("bytes", given)
    raise ValueError("not a budget")


def _parse_text(text: str) -> Budget:
    if text in ("min", "auto"):
        return Budget("min" if text == "min" else "auto")
    match = re.fullmatch(r"(\d*\.?\d+)\s*(%|[kmgtp]i?b|b|)(\s+total)?", text)
    if not match or (match[3] and match[2] in ("%", "")):
        raise ValueError("not a budget")
    number, unit, total = match.groups()
    if unit == "%":
        if not 0 < float(number) <= 100:
            raise ValueError("not a share")
        return Budget("share", float(number) / 100)
    if not unit and "." in number:
        return parse_budget(float(number))
    return Budget("total" if total else "bytes", int(TypeAdapter(ByteSize).validate_python(number + unit)))


def _tidy(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


def _listed(given: object) -> object:
    return () if given is None else (given,) if isinstance(given, str) else given


def _switched_off(given: object) -> object:
    if given == "":
        raise ValueError("an empty path")
    return None if given is False else "host" if _tidy(given) == "host" else given


Names = Annotated[
    tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...], BeforeValidator(_listed)
]
Directory = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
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
    offload: Annotated[Literal["host"] | Directory | None, BeforeValidator(_switched_off)] = Field(
        default=None, description='"host" or a directory'
    )
    capture: Annotated[Directory | None, BeforeValidator(_switched_off)] = Field(
        default=None, description="a directory"
    )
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
        name = str(error.errors()[0]["loc"][0])
        takes = Options.model_fields[name].description
        raise OptionError(f"option {name!r} cannot be {given[name]!r}. It takes {takes}.") from None
    if options.compiler == "eager" and (options.inductor or options.mode not in (None, "default")):
        raise OptionError("'mode' and 'inductor' are passed to Inductor, so they cannot go with compiler='eager'.")
    return options
