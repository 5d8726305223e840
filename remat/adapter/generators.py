"""Runs a random op from a given state of its generator, though other threads may be drawing from the default one.

Many random ops take no generator, and torch has no public way to give them one.
"""

import math
import threading
import zlib
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from remat.adapter.ops import argument_names, has_tag, tree_leaves, words_of
from remat.errors import RematError

# An op that uses the default generator is tried this many times, since a draw by another thread spoils a try.
MOST_TRIES = 32
CHECKSUM_BYTES = 4
CALLS_CACHED = 1024  # This is meant to cover a model's distinct random calls at several sizes.
# CUDA's dropout loads at most this many bytes at once. The width of its loads, which depends on a tensor's address,
# decides how far it advances the generator.
ALIGNMENT = 16

_lock = threading.RLock()  # Two threads that run remat's code must not set a generator's state at once.


def is_custom(op: Any) -> bool:
    """Return whether an op is outside ATen. Its kernel may then use the default generator without the dispatcher."""
    return bool(op.namespace != "aten")


@dataclass(frozen=True)
class Draw:
    """A random op with its arguments."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    @property
    def custom(self) -> bool:
        return is_custom(self.op)

    @property
    def on_cpu(self) -> bool:
        devices = (argument.device for argument in self.args if isinstance(argument, torch.Tensor))
        return torch.device(self.kwargs.get("device") or next(devices, "cpu")).type == "cpu"

    def using(self, generator: torch.Generator) -> Any:
        """Run the op on a CPU, drawing from `generator` unless the call names a generator of its own."""
        names = argument_names(self.op)
        if "generator" in names:
            given = dict(zip(names, self.args)) | self.kwargs
            return self.op(**given | {"generator": given.get("generator") or generator})
        # An op that takes no generator, such as dropout, draws by calling ops that do take one. The mode is not entered
        # with `with`, which sets flags of the whole process. Two threads would leave those set, and Dynamo would then
        # compile nothing.
        _push_mode(_DrawingFrom(generator))
        try:
            return self.op.redispatch(DispatchKeySet(DispatchKey.CPU), *self.args, **self.kwargs)
        finally:
            _pop_mode()  # type: ignore[no-untyped-call]


class _DrawingFrom(TorchDispatchMode):
    """Gives `generator` to every op of this thread that would draw from the CPU's default one."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator = generator

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Draw(op, args, kwargs or {})
        draws = has_tag(op, torch.Tag.nondeterministic_seeded) or "generator" in argument_names(op)
        return call.using(self.generator) if draws and call.on_cpu else call()


def _bytes(generator: torch.Generator) -> bytes:
    """Return a generator's state as bytes, which take nothing from the budget as a tensor would."""
    return generator.get_state().numpy().tobytes()


def save_on_cpu(draw: Draw) -> tuple[torch.Tensor, Any]:
    """Run a random op on a CPU, and return what its replay needs and its result.

    The op draws from a copy of the default generator, which then takes the copy's state.
    """
    shared = torch.default_generator
    start = shared.clone_state()
    before, private = _bytes(start), start.clone_state()
    result = draw.using(private)
    if draw.custom and _bytes(private) == before:
        return _saved(draw, start, result), result  # The op has advanced the default generator itself.
    with _lock:
        if _bytes(shared) == before:
            shared.set_state(private.get_state())
            return _saved(draw, start, result), result
    # Another thread has drawn the same numbers. Draw others, and leave it its place in the sequence.
    del result
    start.manual_seed(int(torch.randint(2**62, (), device="cpu")))
    result = _drawn_from(start.get_state(), draw)
    return _saved(draw, start, result), result


def _saved(draw: Draw, start: torch.Generator, result: Any) -> torch.Tensor:
    """Return the state that a replay starts from.

    A custom op may draw from the default generator, so a checksum of its result is appended to check the replay by.
    """
    if not draw.custom:
        return start.get_state()
    content = np.frombuffer(_bytes(start) + _checksum(result), np.uint8)
    return torch.from_numpy(content.copy())


def _checksum(result: Any) -> bytes:
    checksum = 0
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            checksum = zlib.crc32(np.from_dlpack(words_of(tensor)).data, checksum)
    return checksum.to_bytes(CHECKSUM_BYTES)


def replay_on_cpu(saved: torch.Tensor, draw: Draw) -> Any:
    if not draw.custom:
        return _drawn_from(saved, draw)
    for _ in range(MOST_TRIES):
        result = _drawn_from(saved[:-CHECKSUM_BYTES], draw)
        if _checksum(result) == bytes(saved[-CHECKSUM_BYTES:].tolist()):
            return result
        del result
    raise RematError(
        f"The random op {draw.op} gives another result when it is replayed, as it does if another thread drew from the "
        "default generator while it ran. Give that thread a torch.Generator of its own, or name the op in `keep`."
    )


def _drawn_from(state: torch.Tensor, draw: Draw) -> Any:
    with torch.random.fork_rng([]) if draw.custom else nullcontext():
        if draw.custom:
            torch.set_rng_state(state)
        return draw.using(torch.Generator().set_state(state))


@dataclass
class _Advance:
    """The least that a call has been seen to advance a CUDA generator by. Any more is another thread's doing."""

    least: float = math.inf


@lru_cache(maxsize=CALLS_CACHED)
def _advance_of(call: Hashable) -> _Advance:
    return _Advance()


def _describe(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.data_ptr() % ALIGNMENT
    return argument  # type: ignore[no-any-return]


def _offset(state: torch.Tensor) -> int:
    return int(state.view(torch.int64)[1])


def save_on_cuda(draw: Draw, gpu: int) -> tuple[torch.Tensor, Any]:
    """Run a random op on a GPU, and return the generator's states before and after it, and its result.

    Fused dropout and attention take no generator, so another thread may disturb them. The second state shows whether a
    replay drew the same numbers.
    """
    arguments = map(_describe, tree_leaves((draw.args, draw.kwargs)))
    known = _Advance() if draw.custom else _advance_of((draw.op, gpu, *arguments))
    with _lock:
        before, tries = torch.cuda.get_rng_state(gpu), 0
        while True:
            result, after = draw(), torch.cuda.get_rng_state(gpu)
            advance, tries = _offset(after) - _offset(before), tries + 1
            if 0 < advance < known.least:  # The advance is negative if the generator was seeded meanwhile.
                known.least = advance
            if advance <= known.least or tries == MOST_TRIES:
                return torch.cat([before, after]), result
            del result
            torch.cuda.set_rng_state(before, gpu)


def replay_on_cuda(states: torch.Tensor, draw: Draw, gpu: int) -> Any:
    before, after = (state.clone() for state in states.chunk(2))
    for _ in range(MOST_TRIES):
        with _lock:
            current = torch.cuda.get_rng_state(gpu)
            torch.cuda.set_rng_state(before, gpu)
            try:
                result, end = draw(), torch.cuda.get_rng_state(gpu)
            finally:
                torch.cuda.set_rng_state(current, gpu)
        if torch.equal(end, after):
            return result
        del result
        if _offset(end) < _offset(after):
            break  # Another thread drew during the forward, so the state that the op began from is lost.
    raise RematError(
        f"A random op cannot be replayed, because another thread drew from the default generator of cuda:{gpu} while "
        "it ran. Give that thread a torch.Generator of its own, or name the op in `keep`."
    )
