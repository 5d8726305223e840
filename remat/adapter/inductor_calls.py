"""What the code of a schedule calls, as Inductor's own code does, where the public op takes several times as long."""

import torch

# This gives another shape to a tensor's memory. Autograd does not take the result for a view.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
