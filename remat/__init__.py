"""A torch.compile backend that fits a training step into a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from remat.errors import BudgetError, RematError

if TYPE_CHECKING:
    from remat.api.blocks.model import compile
    from remat.api.measure import measure
    from remat.api.partition import partitioner
    from remat.api.report import report
    from remat.api.verify import verify
    from remat.offline.analysis import analyze
    from remat.reporting.report import Report

__version__ = "0.1.0"
__all__ = ["BudgetError", "RematError", "Report", "analyze", "compile", "measure", "partitioner", "report", "verify"]

# These load on first use, so that `remat --help` need not import torch.
_HOMES = {
    "Report": "remat.reporting.report",
    "analyze": "remat.offline.analysis",
    "compile": "remat.api.blocks.model",
    "measure": "remat.api.measure",
    "partitioner": "remat.api.partition",
    "report": "remat.api.report",
    "verify": "remat.api.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'remat' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
