"""Builds the library that takes the place of CUDA's. This must not import torch, which would bind to the real ones."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
TORCH = Path(importlib.util.find_spec("torch").origin).parent
# NVIDIA's wheels lack the headers of nvcc's own runtime, which Triton ships.
HEADERS = [TORCH.parent / folder / "include" for folder in ("nvidia/cu13", "nvidia/cudnn", "triton/backends/nvidia")]
DRIVER = "libcuda.so.1"
REPLACED = re.compile(r"\b(?:(?:__)?cuda|cu|cublas|cudnn)[A-Z]\w+")
LEFT_REAL = re.compile(r"cudnnGet(\w*Version|Property|ErrorString)")  # torch chooses its kernels by cuDNN's version.


@cache
def is_possible():
    """Return whether torch is built for CUDA 13, and there is no real driver to use."""
    if sys.platform != "linux" or not (TORCH / "lib/libtorch_cuda.so").exists() or not HEADERS[0].exists():
        return False
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return True
    return False


@cache
def folder():
    """Return the folder that has the library, under the driver's name, and what is compiled for the null GPU."""
    key = hashlib.sha256(f"{TORCH} {importlib.metadata.version('torch')}".encode())
    for source in (*SOURCES, Path(__file__).with_name("card.h"), Path(__file__)):
        key.update(source.read_bytes())
    path = Path(tempfile.gettempdir(), f"remat-null-gpu-{os.getuid()}-{key.hexdigest()[:16]}")
    if not (path / DRIVER).exists():
        path.mkdir(exist_ok=True)
        _build(path / DRIVER)
    return path


def _build(library):
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        defaults, built = Path(scratch, "defaults.cpp"), Path(scratch, DRIVER)
        lines = (f'extern "C" int {name}() __attribute__((weak, alias("succeed")));' for name in _functions_called())
        defaults.write_text("\n".join(['extern "C" int succeed() { return 0; }', *lines]))
        flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{DRIVER}", *(f"-isystem{path}" for path in HEADERS)]
        subprocess.run(["g++", *flags, *SOURCES, defaults, "-o", built], check=True)
        built.rename(library)


def _functions_called():
    """Return the CUDA functions that torch imports, and all of the driver's.

    Any that the sources lack just succeeds.
    """
    command = ["nm", "--dynamic", "--undefined-only", *TORCH.glob("lib/*.so")]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    names = REPLACED.findall(imported + (HEADERS[0] / "cuda.h").read_text())
    return sorted({name for name in names if not LEFT_REAL.fullmatch(name)})


@cache
def library():
    """Load the library globally, so that later libraries find its symbols before those that they were linked with."""
    return ctypes.CDLL(str(folder() / DRIVER), ctypes.RTLD_GLOBAL)
