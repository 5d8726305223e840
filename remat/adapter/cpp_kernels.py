"""Builds Inductor's C++ kernels several to a library.

Inductor runs the C++ compiler once for each kernel, and most of each run goes to loading torch's headers. For one
block of a Llama that is half of the wait.
"""

import itertools
import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import _HEADER_DIR, CodeCacheFuture

from remat.adapter import caches
from remat.adapter.autotuning import tune_in_place

# A kernel of any other form, such as a template's, may declare things that would clash with another kernel's.
PLAIN_KERNEL = re.compile(r'\s*(#include <\S+>)\s*extern "C"\s+(void\s+kernel\((?:(?!#include|#define).)*)', re.DOTALL)
SIZE = "const int64_t"
BUILDS_PER_HEADER = 3  # Precompiling torch's headers takes as long as it saves in about this many builds.


class _Library(NamedTuple):
    """A C++ library whose one function takes a kernel's number, and as many pointers and sizes as any kernel needs."""

    source: str
    pointers: int
    sizes: int


@dataclass(eq=False)
class _CppKernel:
    types: list[str]  # These are the C++ types of the arguments: first the pointers, and then the sizes.
    header: str
    definition: str
    place: tuple[_Library, int] | None = None

    @property
    def sizes(self) -> int:
        return self.types.count(SIZE)

    @property
    def pointers(self) -> int:
        return len(self.types) - self.sizes

    @property
    def key(self) -> str:
        return repr((self.types, self.header, self.definition))


class _BuildState(threading.local):
    def __init__(self) -> None:
        # These kernels have no library yet. They may come from any module that is being loaded.
        self.kernels: list[_CppKernel] = []
        self.waits: list[Callable[[], None]] | None = None


_unplaced = _BuildState()
_builds = itertools.count(1)


@contextmanager
def built_together() -> Iterator[None]:
    """Put off building the kernels of all code that is loaded inside, until the end. None may run before then."""
    outer, _unplaced.waits = _unplaced.waits, []
    try:
        yield
    finally:
        waits, _unplaced.waits = _unplaced.waits, outer
        for wait in waits:
            wait()


class KernelBuilder(AsyncCompile):
    """A replacement for `AsyncCompile` in generated code, which defines its kernels and then calls `wait`."""

    def cpp_pybinding(self, argtypes: list[str], source_code: str) -> Any:
        pointers = sum(name.endswith("*") for name in argtypes)
        if not (pointers and (match := PLAIN_KERNEL.fullmatch(source_code))) or set(argtypes[pointers:]) - {SIZE}:
            return super().cpp_pybinding(argtypes, source_code)
        _unplaced.kernels.append(kernel := _CppKernel(argtypes, match[1], match[2]))
        return kernel

    def wait(self, scope: dict[str, Any]) -> None:
        if _unplaced.waits is None:
            self._wait(scope)
        else:
            _unplaced.waits.append(partial(self._wait, scope))

    def _wait(self, scope: dict[str, Any]) -> None:
        kernels = {name: value for name, value in scope.items() if isinstance(value, _CppKernel)}
        waiting, _unplaced.kernels = [*_unplaced.kernels, *kernels.values()], []
        is_new = _place([kernel for kernel in waiting if not kernel.place])
        precompiles = is_new and _is_worth_precompiling()
        entries = {}
        for library in {kernel.place[0] for kernel in waiting if kernel.place}:
            types = [SIZE, *["void*"] * library.pointers, *[SIZE] * library.sizes]
            with config.patch(cpp_cache_precompile_headers=precompiles):
                entries[library] = super().cpp_pybinding(types, library.source)
        for name, kernel in kernels.items():
            assert kernel.place
            entry = entries[kernel.place[0]]
            scope[name] = _caller(
                entry.result() if isinstance(entry, CodeCacheFuture) else entry, kernel, *kernel.place
            )
        super().wait(scope)
        tune_in_place(scope.values())


def _is_worth_precompiling() -> bool:
    """Count a build, and return whether it should use precompiled headers, which Inductor makes if there are none."""
    is_due = next(_builds) > BUILDS_PER_HEADER or any(Path(_HEADER_DIR).glob("*.gch"))
    return is_due and config.cpp_cache_precompile_headers


def _place(kernels: list[_CppKernel]) -> bool:
    """Give each kernel the library that it was built in before, or else a new one. Return whether any is new.

    Each worker gets one library to build.
    """
    store, distinct = caches.store("remat-kernels"), {kernel.key: kernel for kernel in kernels}
    for key, kernel in distinct.items():
        if store and (found := store.read("kernel", key, json.loads)):
            kernel.place = _Library(*found[0]), found[1]
    new = [kernel for kernel in distinct.values() if not kernel.place]
    for batch in filter(None, (new[first :: get_compile_threads()] for first in range(get_compile_threads()))):
        library = _library_of(batch)
        for number, kernel in enumerate(batch):
            kernel.place = library, number
            if store:
                store.write("kernel", kernel.key, json.dumps(kernel.place).encode())
    for kernel in kernels:
        kernel.place = distinct[kernel.key].place
    return bool(new)


def _library_of(kernels: Sequence[_CppKernel]) -> _Library:
    pointers, sizes = max(kernel.pointers for kernel in kernels), max(kernel.sizes for kernel in kernels)
    lines, cases = list(dict.fromkeys(kernel.header for kernel in kernels)), []
    for number, kernel in enumerate(kernels):
        lines += [f"namespace k{number} {{", f"static __attribute__((noinline)) {kernel.definition}", "}"]
        names = [*(f"p{n}" for n in range(pointers - kernel.pointers, pointers)), *(f"s{n}" for n in range(sizes))]
        arguments = ", ".join(f"({kind}){name}" for kind, name in zip(kernel.types, names))
        cases.append(f"case {number}: return k{number}::kernel({arguments});")
    parameters = ["int64_t number", *(f"void* p{n}" for n in range(pointers)), *(f"int64_t s{n}" for n in range(sizes))]
    lines += [f'extern "C" void kernel({", ".join(parameters)}) {{', "switch (number) {", *cases, "}}"]
    return _Library("\n".join(lines) + "\n", pointers, sizes)


def _caller(entry: Callable[..., None], kernel: _CppKernel, library: _Library, number: int) -> Callable[..., None]:
    """Return a function that calls one kernel of a library.

    It fills in the arguments that this kernel lacks: each pointer with its first tensor, and each size with 0.
    """
    pointers, sizes = library.pointers - kernel.pointers, (0,) * (library.sizes - kernel.sizes)
    return lambda *arguments: entry(number, *arguments[:1] * pointers, *arguments, *sizes)
