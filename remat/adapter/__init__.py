"""The only code that names torch's private modules, and that knows how its versions differ."""

from remat.adapter.version import require_supported_torch

require_supported_torch()
