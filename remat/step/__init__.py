"""One budget for a training step, however many graphs it calls. docs/architecture.md walks through three steps.

`observe` turns what torch did into frozen `records`, `policy` decides from those alone, and `coordinator` remembers
and acts. `shapes` has the ranges of sizes to plan for, and `reports` what the user is told.
"""
