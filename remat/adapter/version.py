"""Which versions of torch remat runs on."""

import warnings
from importlib import import_module

import torch
from packaging.version import Version

from remat.errors import RematError

OLDEST, NEWEST = (2, 11), (2, 14)
TORCH = Version(torch.__version__).release[:2]
# These are some of the private names that remat uses, by module. A torch newer than NEWEST is accepted only if it still
# has them.
RELIED_ON = {
    "torch._C": ("_IncludeDispatchKeyGuard", "_dispatch_keyset_full_after", "_parse_dispatch_key"),
    "torch._dynamo.backends.distributed": ("SubmodCompiler",),
    "torch._dynamo.config": ("automatic_dynamic_local_pgo", "automatic_dynamic_remote_pgo"),
    "torch._dynamo.convert_frame": ("compile_lock",),
    "torch._dynamo.decorators": ("_nonrecursive_disable_wrapper_code",),
    "torch._dynamo.eval_frame": (
        "_callback_from_stance",
        "_create_wrapped_callback",
        "_is_skip_guard_eval_unsafe_stance",
        "cached_backends",
        "get_compiler_fn",
    ),
    "torch._dynamo.exc": ("ShortenTraceback",),
    "torch._dynamo.pgo": ("_CODE_STATE", "CodeState"),
    "torch._dynamo.types": ("ConvertFrameReturn", "FrameAction"),
    "torch._functorch.config": ("backward_pass_autocast", "force_non_lazy_backward_lowering"),
    "torch._functorch.partitioners": ("_extract_fwd_bwd_modules", "_must_be_in_backward", "_must_be_in_forward"),
    "torch._inductor.compile_fx": ("compile_fx", "compile_fx_inner"),
    "torch._inductor.config": ("custom_partitioner_fn", "_pre_fusion_custom_pass", "_post_fusion_custom_pass"),
    "torch._inductor.codegen.wrapper": ("AllocateLine", "FreeIfNotReusedLine", "FreeLine", "ReuseLine"),
    "torch._ops": ("_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS", "_higher_order_ops"),
    "torch.autograd": ("_enable_profiler_legacy",),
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
