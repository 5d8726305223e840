"""Says where the user's code failed, in one line."""

import traceback
from pathlib import PurePath

import torch

from remat.adapter import fake

USE_CAPTURE = 'Run one real step with options={"capture": "graphs"}, and analyse that folder.'


def failure(who: str, error: BaseException) -> str:
    error, stack = fake.original_error(error)
    if isinstance(error, fake.NeedsData):
        return f"{who} calls {error.func} at {own_line(stack)}, which needs real data. {USE_CAPTURE}"
    message = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"{who} raised {type(error).__name__} at {own_line(stack)}" + (f": {message}." if message else ".")


def own_line(stack: traceback.StackSummary) -> str:
    """Return the innermost line of a stack that is neither torch's nor remat's."""
    packages = (PurePath(torch.__file__).parent, PurePath(__file__).parents[1])
    files = [frame for frame in stack if not frame.filename.startswith("<")]
    own = [frame for frame in files if not any(map(PurePath(frame.filename).is_relative_to, packages))]
    return f"{PurePath(own[-1].filename).name}:{own[-1].lineno}" if own else "its call"
