"""Builds and loads the emulator's C++. This must not import torch, which looks for the CUDA hooks only once."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def is_possible():
    """Return whether this is Linux with a CPU build of torch. A CUDA build has its own guard, hooks and kernels."""
    return sys.platform == "linux" and not any((TORCH / f"lib/libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip"))


@cache
def library():
    key = hashlib.sha256(f"{TORCH} {importlib.metadata.version('torch')}".encode())
    for source in SOURCES:
        key.update(source.read_bytes())
    path = Path(tempfile.gettempdir(), f"remat-emulator-{os.getuid()}-{key.hexdigest()[:16]}.so")
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}")
        flags = [f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
        subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", *SOURCES, "-o", unfinished, *flags], check=True)
        unfinished.rename(path)
    return ctypes.CDLL(str(path))


def call(name, *integers, returns=ctypes.c_int64):
    function = getattr(library(), name)
    function.restype = returns
    return function(*map(ctypes.c_int64, integers))
