"""Compiling for a while with another backend, and leaving Dynamo as it was."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo.config
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import convert_frame, pgo
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from remat.adapter.dynamo import RETIRED

__all__ = ["compiling_aside", "named_leaves", "tree_map_only"]


def named_leaves(tree: object) -> list[tuple[str, Any]]:
    return [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]


@contextmanager
def compiling_aside(backend: Callable[..., Any]) -> Iterator[None]:
    """Inside, whatever has been given to torch.compile uses `backend`. Its code is dropped at the end."""
    earlier = {id(guards): guards for guards in _guard_managers()}
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, copy.deepcopy(pgo._CODE_STATE)
    more_room = torch._dynamo.config.patch(recompile_limit=2 * torch._dynamo.config.recompile_limit)
    try:
        with more_room, torch.compiler.set_stance(force_backend=backend):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen  # or a size used only here would make the user's next graph dynamic
        for guards in _guard_managers():
            if id(guards) not in earlier and not isinstance(guards, DeletedGuardManagerWrapper):
                _retire(guards)


def _guard_managers() -> list[Any]:
    codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
    return [entry.guard_manager for code in codes for entry in _debug_get_cache_entry_list(code)]


def _retire(guards: Any) -> None:
    """An entry cannot be removed, but one that is tied to an object which no frame has uses none of the limit."""
    retired = DeletedGuardManagerWrapper("it was compiled by remat.verify")
    retired.id_matched_objs = {RETIRED: weakref.ref(_retire)}
    guards.extra_state.invalidate(guards.cache_entry, retired)
