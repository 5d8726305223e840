"""The report that users get. Its renderers load on first use, so that training imports neither rich nor Jinja."""

import os
from dataclasses import replace

from remat.reporting.model import StepReport
from remat.util.files import path_of, write_atomically
from remat.util.units import size_text


class Report(StepReport):
    """A step's plans and figures, as text, JSON or a page."""

    def __str__(self) -> str:
        from remat.reporting.text import to_text

        return to_text(self)

    def to_json(self) -> str:
        """Return the document that `remat analyze --json` prints."""
        from remat.reporting.summary import to_json

        return to_json(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return one self-contained page, and also write it to `path` if that is given."""
        from remat.reporting.page import to_html

        page = to_html(self)
        if path is not None:
            write_atomically(path_of(path), page)
        return page

    def _repr_html_(self) -> str:
        from remat.reporting.page import for_notebook

        return for_notebook(self)


def with_accumulated(report: Report, size: int) -> Report:
    """Return the report with `size` bytes of earlier micro-batches' gradients added to the step's figures."""
    if not size:
        return report
    note = f"The step's peaks and its budget include {size_text(size)} of accumulated gradients."
    return replace(
        report,
        peak_bytes=report.peak_bytes + size,
        baseline_peak_bytes=report.baseline_peak_bytes + size,
        budget_bytes=report.budget_bytes and report.budget_bytes + size,
        notes=(*report.notes, note),
        accumulated_bytes=size,
    )
