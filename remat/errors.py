"""The errors that remat raises."""


class RematError(Exception):
    """A request that remat cannot meet. The message says why, and what to do."""


class OptionError(RematError, ValueError):
    """An unknown option, or a value that it does not take."""


class BudgetError(RematError, RuntimeError):
    """No plan fits the budget. A budget of `lowest_peak_bytes` would be met."""

    def __init__(self, message: str, lowest_peak_bytes: int) -> None:
        super().__init__(message)
        self.lowest_peak_bytes = lowest_peak_bytes

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (self.args[0], self.lowest_peak_bytes)
