"""A question about a job, checked and in one form. This needs no torch."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from remat.errors import OptionError
from remat.offline.loop import Optimizer, TrainingLoop
from remat.options import Options
from remat.plan.cost.devices import Device

# For torch's name of each dtype, this has the other names that people use.
DTYPES = {"bfloat16": ("bf16",), "float16": ("fp16", "half"), "float32": ("fp32", "float")}
OFF = ("none", "false", "off", "no")
LARGEST_COUNT = 2**16  # Neither an adapter's rank nor the number of cards may be larger.


@dataclass(frozen=True)
class Request:
    options: Options
    device: Device
    optimizer: Optimizer
    loop: TrainingLoop
    autocast: str | None = None  # This is a key of DTYPES.
    lora: int | None = None
    nf4: bool = False
    gpus: int | None = None  # None means one card, or as many as a sharded model has.
    batch: int | None = None  # None means the target's own batch.
    seq: int | None = None
    by_blocks: bool = False  # The model is compiled as by `remat.compile`, which takes it whole under some options.

    def with_options(self, **options: Any) -> "Request":
        return replace(self, options=self.options.model_copy(update=options))

    @property
    def shards(self) -> bool:
        return self.gpus is not None and self.gpus > 1

    @property
    def traces_blocks(self) -> bool:
        """Return whether `remat.compile` traces the blocks. Under FSDP2, `Groups` compiles each apart instead."""
        return self.by_blocks and not (self.shards or self.options.budget.kind == "min" or self.options.offload)

    def graphs_key(self) -> str:
        """Return a key of all the parts of the request that the traced graphs depend on."""
        options = {name: value for name, value in self.options if name not in ("budget", "capture")}
        device = vars(self.device) | {"tf32_units": sorted(self.device.tf32_units)}
        model = self.autocast, self.lora, self.nf4, self.shards, self.traces_blocks
        return repr((options, device, model, self.batch, self.seq))


def dtype_named(name: object) -> str | None:
    text = str(name).strip().lower().removeprefix("torch.")
    return next((dtype for dtype, others in DTYPES.items() if text in (dtype, *others)), None)


def autocast_dtype(given: object) -> str | None:
    if str(given).strip().lower() in OFF:
        return None
    if (dtype := dtype_named(given)) in (None, "float32"):
        raise OptionError(f"autocast cannot be {given!r}. It takes bf16, fp16 or off.")
    return dtype


def count_given(name: str, given: object) -> int | None:
    if given is None:
        return None
    if isinstance(given, Integral | str) and not isinstance(given, bool):
        with suppress(ValueError):
            if 0 < (count := int(given)) <= LARGEST_COUNT:
                return count
    raise OptionError(f"{name} cannot be {given!r}. It takes a whole number from 1 to {LARGEST_COUNT}, such as 8.")


def asks_for_nf4(quantize: object) -> bool:
    if (name := re.sub(r"[\s_-]", "", str(quantize).lower())) not in (*OFF, "nf4"):
        raise OptionError(
            f"quantize cannot be {quantize!r}. It takes nf4. For another format, quantize the model yourself."
        )
    return name == "nf4"
