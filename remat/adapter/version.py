"""Which versions of torch remat runs on."""

import warnings
from importlib import import_module

import torch
from packaging.version import Version

from remat.errors import RematError

OLDEST, NEWEST = (2, 11), (2, 14)
TORCH = Version(torch.__version__).release[:2]
RELIED_ON = {
    "torch._dynamo.exc": ("ShortenTraceback",),
    "torch._functorch.config": ("backward_pass_autocast", "force_non_lazy_backward_lowering"),
    "torch._functorch.partitioners": ("_extract_fwd_bwd_modules", "_must_be_in_backward", "_must_be_in_forward"),
    "torch._inductor.compile_fx": ("compile_fx", "compile_fx_inner"),
    "torch._inductor.config": ("custom_partitioner_fn", "_pre_fusion_custom_pass"),
    "torch._inductor.codegen.wrapper": ("AllocateLine", "FreeIfNotReusedLine", "FreeLine", "ReuseLine"),
    "torch.autograd": ("_enable_profiler_legacy",),
    "torch.fx.graph": ("_BoxedCodeGen",),
}


def require_supported_torch(version: tuple[int, ...] = TORCH) -> None:
    tested = "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    found = ".".join(map(str, version))
    if version < OLDEST:
        raise RematError(f"remat needs {tested}, and this is torch {found}. Upgrade with: pip install -U torch")
    if version > NEWEST:
        if gone := [f"{module}.{name}" for module, names in RELIED_ON.items() for name in names if _gone(module, name)]:
            raise RematError(f"torch {found} no longer has {', '.join(gone)}, which remat relies on. Use {tested}.")
        warnings.warn(f"remat is tested on {tested}, and this is torch {found}.", stacklevel=2)


def _gone(module: str, name: str) -> bool:
    try:
        return not hasattr(import_module(module), name)
    except ImportError:
        return True
