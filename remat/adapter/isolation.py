"""Makes torch.compile use another backend for a while, in one thread, and then leaves Dynamo as it was.

Dynamo's public controls, `set_stance` and `reset`, act on every thread and on all compiled code.
"""

import copy
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
import torch._dynamo.config
from torch._dynamo import convert_frame, decorators, eval_frame, pgo
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import ConvertFrameReturn, FrameAction
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

__all__ = ["SharedPatch", "compiling_aside", "named_leaves", "tree_map_only"]

# A cache entry counts towards the recompile limit only if the frame's locals hold the live objects in its
# `id_matched_objs`. No local has this name, so a weak reference to any live object under it stops the entry counting.
RETIRED = "<no local>"


def named_leaves(tree: object) -> list[tuple[str, Any]]:
    """Return each leaf of a nested structure with its path. torch's pytrees are in a private module."""
    return [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]


class SharedPatch:
    """Turns a context manager into one that the first thread to arrive enters, and the last to leave exits."""

    def __init__(self, patch: Callable[[], AbstractContextManager[None]]) -> None:
        self.patch, self.lock, self.users, self.undo = patch, threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.undo.enter_context(self.patch())
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undo.close()


class _IsolationState(threading.local):
    callback: "_FrameCallback | None" = None


_this_thread = _IsolationState()


@contextmanager
def compiling_aside(backend: Callable[..., Any], **config: Any) -> Iterator[None]:
    """Inside, each torch.compile'd function that this thread calls is compiled by `backend`, with Dynamo's `config`.

    The compiled code is dropped at the end.
    """
    outer, callback = _this_thread.callback, _FrameCallback(backend, config)
    # A checkpoint calls compiled code during the backward, which on a GPU would otherwise run in another thread.
    with _stance_for_each_thread, torch.autograd.set_multithreading_enabled(False):
        _this_thread.callback = callback
        try:
            yield
        finally:
            _this_thread.callback = outer
            with convert_frame.compile_lock:
                callback.drop_code()
                _release(backend)


def _release(backend: Callable[..., Any]) -> None:
    """Have torch.compile forget a backend. It keeps every backend alive, and this one may hold a copy of a model."""
    for key, wrapper in list(eval_frame.cached_backends.items()):
        if getattr(wrapper, "compiler_fn", wrapper) is backend:
            del eval_frame.cached_backends[key]


@SharedPatch
@contextmanager
def _stance_for_each_thread() -> Iterator[None]:
    """Wrap the code that reads Dynamo's stance, since `torch.compiler.set_stance` forces a backend on all threads."""
    usual_callback, usually_skips = eval_frame._callback_from_stance, eval_frame._is_skip_guard_eval_unsafe_stance

    def choose_callback(given: Any) -> Any:
        if _this_thread.callback is None:
            return usual_callback(given)
        return _this_thread.callback if given else given  # None and False turn compilation off.

    def skips_guards() -> bool:
        return _this_thread.callback is None and usually_skips()

    names = vars(eval_frame)
    names.update(_callback_from_stance=choose_callback, _is_skip_guard_eval_unsafe_stance=skips_guards)
    try:
        yield
    finally:
        names.update(_callback_from_stance=usual_callback, _is_skip_guard_eval_unsafe_stance=usually_skips)


class _FrameCallback:
    """The callback with which Dynamo compiles a Python frame that has no cached code."""

    def __init__(self, backend: Callable[..., Any], config: dict[str, Any]) -> None:
        # Dynamo follows this attribute down to the backend, and uses only the cached code that has the same one.
        self._torchdynamo_orig_backend = eval_frame._create_wrapped_callback(eval_frame.get_compiler_fn(backend))
        # Profile-guided optimisation would save the sizes that are seen here for later runs.
        self.config = {"automatic_dynamic_local_pgo": False, "automatic_dynamic_remote_pgo": False} | config
        self.guard_managers: list[Any] = []  # There is one for each cache entry that this callback has made.
        self.over_the_limit: dict[CodeType, ConvertFrameReturn] = {}
        with convert_frame.compile_lock:
            # Dynamo's record is copied, or a size that is seen only here would make the user's next graph dynamic.
            self.sizes_seen = copy.deepcopy(pgo._CODE_STATE or defaultdict(pgo.CodeState))

    def __call__(self, frame: Any, *args: Any) -> ConvertFrameReturn:
        # Dynamo finds `disable(recursive=False)` by looking at its own caller, which would be this method.
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            return ConvertFrameReturn(apply_to_code=False)
        if frame.f_code in self.over_the_limit:
            return self.over_the_limit[frame.f_code]
        with self._own_settings():
            result = self._torchdynamo_orig_backend(frame, *args)
        if result.guarded_code:
            self._hide_from_other_threads(result.guarded_code.guard_manager)
        elif result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY:
            # The recompile limit has been reached. Dynamo would stop compiling this function for every backend.
            result.apply_to_code = False
            self.over_the_limit[frame.f_code] = result
        return result

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        """Apply this callback's settings under the lock that every compilation holds, so that no other sees them."""
        with convert_frame.compile_lock:
            # The user's cache entries count too, and may fill the usual limit.
            limit = 2 * torch._dynamo.config.recompile_limit
            usual, pgo._CODE_STATE = pgo._CODE_STATE, self.sizes_seen
            try:
                with torch._dynamo.config.patch(self.config | {"recompile_limit": limit}):
                    yield
            finally:
                pgo._CODE_STATE = usual

    def _hide_from_other_threads(self, guards: Any) -> None:
        self.guard_managers.append(guards)
        # A thread that only runs cached code, as one does past the recompile limit, ignores the backend.
        guards.root.add_lambda_guard(lambda _: _this_thread.callback is self, ["remat compiled it for a check"], None)
        # This acts as a weak reference that is dead in this thread alone, so that the entry counts towards the
        # recompile limit only here.
        guards.id_matched_objs[RETIRED] = lambda: None if _this_thread.callback is self else self

    def drop_code(self) -> None:
        """Replace this callback's cache entries by ones that never match, since Dynamo cannot remove an entry."""
        while self.guard_managers:
            guards = self.guard_managers.pop()
            if guards.cache_entry is not None:  # It is None if Dynamo has dropped the entry already.
                deleted: Any = DeletedGuardManagerWrapper("it was compiled by remat.verify or remat.analyze")
                deleted.id_matched_objs = {RETIRED: weakref.ref(compiling_aside)}
                guards.extra_state.invalidate(guards.cache_entry, deleted)
