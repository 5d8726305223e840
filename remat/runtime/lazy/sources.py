"""The tensors that a lazy output is made from, which have to keep their values until it is read."""

from collections.abc import Iterable

import torch

from remat.adapter.lazy_tensor import version_of
from remat.errors import RematError
from remat.runtime.fingerprints import Fingerprint

TOO_LATE = (
    "this output is lazy, and was first read after {}, so it can no longer be computed. Read it earlier, "
    "or leave out the option lazy_outputs."
)
CHANGED = TOO_LATE.format("a value that it is made from was changed by an inplace operation")


class Sources:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]
        self.versions, self.fingerprint = list(map(version_of, self.tensors)), Fingerprint(self.tensors)

    def require_unchanged(self) -> None:
        if list(map(version_of, self.tensors)) != self.versions:
            raise RematError(CHANGED)
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in self.tensors):
            raise RematError(TOO_LATE.format("its weights were freed, as FSDP frees them"))
        # Fused optimizers and edits through `.data` change a weight and not its version.
        self.fingerprint.require_unchanged(CHANGED)
