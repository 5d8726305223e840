"""Runs a script or a module on the null GPU: python -m tests.nullgpu [-m] NAME [ARGUMENTS]."""

import runpy
import sys

from tests import nullgpu

if __name__ == "__main__":
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv:
        sys.exit(__doc__)
    nullgpu.install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
