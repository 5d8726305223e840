"""Every decision about plans, as pure functions of frozen records. Nothing here needs torch.

`decide` and `check` run while a graph compiles, and `review` when a new sequence of calls ends its backward.
"""

from remat.step.policy.compiling import check, decide, guess, needs_a_guess, resume
from remat.step.policy.reviewing import keeps_frame, review
from remat.step.policy.sharing import candidates_of, replaced_by

__all__ = [
    "candidates_of",
    "check",
    "decide",
    "guess",
    "keeps_frame",
    "needs_a_guess",
    "replaced_by",
    "resume",
    "review",
]
