"""The op that adds an embedding's gradient to a table in place, with no second table."""

import torch

aten = torch.ops.aten

# The op writes to `table`, and yet its schema declares only a view, so that whatever reads the sum depends on the op
# and nothing else has to keep its order. That is sound only if nothing else reads `table`, which the pass that adds the
# op makes sure of.
_library = torch.library.Library("remat", "FRAGMENT")
_library.define(
    "add_rows(Tensor(a) table, Tensor rows, Tensor indices, Tensor? mask, int padding_idx, bool scale_grad_by_freq) "
    "-> Tensor(a)",
    tags=[torch.Tag.needs_fixed_stride_order],
)


def _add_rows(
    table: torch.Tensor,
    rows: torch.Tensor,
    indices: torch.Tensor,
    mask: torch.Tensor | None,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> torch.Tensor:
    """Add `rows` to `table` at `indices`. The rows of an index are summed in their own dtype, and rounded once.

    An index is renumbered to its first place in sorted order, so ATen's own kernel takes the sums, in its own order, in
    a buffer with a row for each token. No size depends on the data.
    """
    count, indices = indices.numel(), indices.reshape(-1).long()
    # As in a scatter, a negative index counts from the end. One that is masked may be anything.
    indices = indices.where(indices >= 0, indices + table.size(0)).clamp(0, table.size(0) - 1)
    ordered = indices.sort().values
    counted = indices != padding_idx if mask is None else (indices != padding_idx) & mask.reshape(-1)
    places = torch.searchsorted(ordered, indices).where(counted, count)
    sums = aten.embedding_dense_backward(
        rows.reshape(count, table.size(1)), places, count + 1, count, scale_grad_by_freq
    )
    # An index's later places hold zeros, so the order in which a GPU adds them changes nothing.
    return aten.alias(table.index_add_(0, ordered, sums[:count].to(table.dtype)))


_library.impl("add_rows", _add_rows, "CompositeExplicitAutograd")
torch.library.register_fake("remat::add_rows", lambda table, *_: aten.alias(table), lib=_library)
ADD_ROWS = torch.ops.remat.add_rows.default
