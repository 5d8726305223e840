"""Refuses, before any work is done, to write the command's outputs over its inputs."""

import os
from pathlib import Path

from remat.errors import OptionError
from remat.serialize.graph_file import STEP_FILE, files_in
from remat.util.files import path_of

PAGE_SUFFIXES, PAGE_START = (".html", ".htm"), b"<!doctype html"
INPUT_SUFFIXES = (".json", ".py")


def check_outputs(target: str, page: Path | None, capture: Path | None) -> None:
    inputs = [path for path in _named_by(target) if os.path.isfile(path)]
    for flag, outputs in (("--html", [page] if page else []), ("--capture", files_in(capture) if capture else [])):
        for output in filter(os.path.exists, outputs):
            if any(map(output.samefile, inputs)):
                raise OptionError(f"{flag} would overwrite {output}, which is an input. Choose another name.")
    if page and not _may_take_a_page(page):
        raise OptionError(f"--html would overwrite {page}, which is not a page. Choose a name such as plan.html.")
    if page and page.suffix.lower() in INPUT_SUFFIXES:
        raise OptionError(f"--html writes a page, and {page} is named like an input. Choose a name such as plan.html.")


def _named_by(target: str) -> list[Path]:
    path = path_of(target)
    if not os.path.exists(path):
        place = target[3:] if target.lower().startswith("hf:") else target.rpartition(":")[0]
        path = path_of(place.strip() or target)
    return [path, *files_in(path.parent if path.name == STEP_FILE else path)]


def _may_take_a_page(path: Path) -> bool:
    """Return whether a page may be written to this path.

    A target's code can read any file, so no file that holds something other than a page is safe to replace.
    """
    if not os.path.exists(path):
        return True
    if not path.is_file():
        return False
    if path.resolve().suffix.lower() in PAGE_SUFFIXES:
        return True
    with path.open("rb") as file:
        start = file.read(256)
    return not start or start.lstrip().lower().startswith(PAGE_START)
