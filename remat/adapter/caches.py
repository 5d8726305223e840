"""Finds where torch keeps what it has compiled, and the settings that its keys cover. Neither is public."""

import json
from pathlib import Path

import torch
import torch._dynamo.config
import torch._functorch.config
import torch._inductor.config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from remat.util.store import Store


def cache_directory() -> Path | None:
    """Return Inductor's cache directory, or None if the user has turned torch's caches off."""
    return None if torch.compiler.config.force_disable_caches else Path(cache_dir())


def store(folder: str = "remat") -> Store | None:
    """Return a store for remat's own results, or None if the user has turned torch's caches off."""
    from remat.adapter.inductor import SOURCE_DIGEST

    return None if (directory := cache_directory()) is None else Store(directory / folder, SOURCE_DIGEST)


def settings_of_torch() -> str:
    """Return the settings of Dynamo, AOTAutograd and Inductor, and some of torch's own, as text for a key."""
    configs = (torch._dynamo.config, torch._functorch.config, torch._inductor.config)
    settings = [config.save_config_portable() for config in configs]  # type: ignore[attr-defined]
    state = [torch.version.git_version, torch.get_default_dtype(), torch.get_num_threads()]
    return json.dumps([state, settings], default=_text, sort_keys=True)


def _text(value: object) -> object:
    """Describe a value in the same way in every process, unless only its address tells it from other objects."""
    if isinstance(value, set | frozenset):
        return sorted(str(_text(item)) for item in value)
    return getattr(value, "__qualname__", None) or repr(value)
