"""The errors that remat raises."""


class RematError(Exception):
    """A request that remat cannot meet. The message says why, and what to do."""


class OptionError(RematError, ValueError):
    """An unknown option, or a value that it does not take."""


class BudgetError(RematError):
    """No plan fits the budget. A budget of `lowest_peak_bytes` would be met."""

    def __init__(self, message: str, lowest_peak_bytes: int) -> None:
        super().__init__(message, lowest_peak_bytes)
        self.lowest_peak_bytes = lowest_peak_bytes

    def __str__(self) -> str:
        return str(self.args[0])
