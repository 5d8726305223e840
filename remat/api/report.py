"""`remat.report()`, which returns the latest report or says why there is none."""

from remat.adapter import dynamo
from remat.errors import RematError
from remat.reporting import latest
from remat.reporting.messages import nothing_planned
from remat.reporting.report import Report


def report() -> Report:
    """Return the plan of the latest training step: its peak, its cost, and what is saved and recomputed."""
    if (found := latest.describe()) is None:
        raise RematError(nothing_planned(dynamo.latest_obstacle()))
    return found
