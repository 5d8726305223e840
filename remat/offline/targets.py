"""Loads a model and its inputs from `file.py:function` or `package.module:function`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from remat.adapter.isolation import tree_map_only
from remat.adapter.ops import tree_leaves
from remat.errors import RematError
from remat.offline.failures import failure
from remat.offline.weightless import Weightless
from remat.util.files import path_of


@dataclass(frozen=True)
class Target:
    name: str
    model: Callable[..., Any]
    inputs: Any
    notes: tuple[str, ...] = ()
    # This identifies all that the model is made from. If it is None, that is unknown, and no trace is cached.
    identity: str | None = None

    @property
    def batch(self) -> int:
        """Return the first dimension of the first input tensor, or 0 if there is none."""
        tensors = [leaf for leaf in tree_leaves(self.inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        return len(tensors[0]) if tensors else 0

    def label(self, batch: int | None, seq: int | None) -> str:
        return f"{self.name} at batch {batch}" if batch and self.name else self.name

    def inputs_for(self, batch: int | None, seq: int | None) -> Any:
        """Return the inputs at another batch size, or as they are if `batch` is None."""
        before, resized = self.batch, dict[int, torch.Tensor]()
        if batch is None:
            return self.inputs
        if not before:
            raise RematError(f"the inputs of {self.name} hold no tensor, so their batch size cannot be changed.")

        def resize(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.ndim or len(tensor) != before:
                return tensor
            empty = torch.empty(batch, *tensor.shape[1:], dtype=tensor.dtype, device="meta")
            return resized.setdefault(id(tensor), empty.requires_grad_(tensor.requires_grad))

        return tree_map_only(torch.Tensor, resize, self.inputs)

    def uncompiled(self) -> AbstractContextManager[list[str]]:
        """Return a context in which the model can run on fake tensors without Dynamo. It gives its assumptions."""
        return nullcontext([])

    def without_images(self, inputs: Any) -> Any:
        """Return the text alone, if remat made up images to go with it. Otherwise return None."""
        return None


def load_function(target: str) -> Target:
    place, _, name = (part.strip() for part in target.rpartition(":"))
    with Weightless(), _as_a_script(place):
        with _blamed(f"importing {place}"):
            module = _imported(place)
        if not callable(make := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
            raise RematError(f"{place} has no function {name!r}. It defines: {', '.join(own) or 'none'}.")
        with _blamed(f"{name}()"):
            made = make()
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise RematError(
            f"{name}() must return a model and its inputs, as in `return model, (x,)`, not a {type(made).__name__}."
        )
    return Target(target, made[0], dict(made[1]) if isinstance(made[1], Mapping) else made[1])


def _imported(place: str) -> ModuleType:
    if not place.endswith(".py"):
        return importlib.import_module(place)
    path = path_of(place)
    if not path.is_file():
        raise RematError(f"there is no file {place}.")
    # Dynamo finds a function's globals by its module's name, which must not be that of another module.
    name = (
        path.stem if path.stem.isidentifier() and path.stem not in sys.modules else f"remat_target_{len(sys.modules)}"
    )
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _as_a_script(place: str) -> Iterator[None]:
    """Let the user's code run as a script would: it can import what lies beside it, and sees none of remat's flags."""
    folders = [path_of(place).parent, Path()] if place.endswith(".py") else [Path()]
    sys.path[:0] = [name for name in (str(folder.absolute()) for folder in folders) if name not in sys.path]
    arguments, sys.argv = sys.argv, [place]
    try:
        yield
    finally:
        sys.argv = arguments


@contextmanager
def _blamed(who: str) -> Iterator[None]:
    try:
        yield
    except RematError:
        raise
    except (Exception, SystemExit) as error:
        raise RematError(failure(who, error)) from error
