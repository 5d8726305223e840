"""`remat run`, which starts a command whose Python processes add `RematCallback` to each Trainer."""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from remat.options import parse_options

STARTUP = Path(__file__).with_name("startup")  # Python imports the `sitecustomize` in this folder as it starts.
CANNOT_RUN, NOT_FOUND = 126, 127  # These are a shell's exit statuses.


def run(command: Sequence[str], options: Mapping[str, Any]) -> int:
    """Become the command, so that it gets this process's signals and gives its exit status. Return only on failure."""
    parsed = parse_options(options)
    # The command may change its directory before it makes a trainer.
    absolute = {name: str(getattr(parsed, name)) for name in ("offload", "capture") if name in options}
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "REMAT_RUN_OPTIONS": json.dumps({**options, **absolute})}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores this signal, and the command would inherit that.
    try:
        os.execvpe(command[0], list(command), os.environ | settings | {"REMAT_RUN_PID": str(os.getpid())})
    except OSError as error:
        print(f"remat: error: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
