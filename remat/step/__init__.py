"""Keeps a training step within one budget, however many graphs it calls. docs/design.md walks through a step.

`calls` runs a call, and asks `coordinator` for its plan. `running` has the step that is under way, and `history` has
those that have run. `prediction`, `models` and `limits` prepare what `planning` gives to `plan_step`, and
`nearby_sizes` skips that work where a larger step's plans will do. `measuring`, `job`, `device_usage` and `observe`
find the memory that no plan accounts for. `misses` decides on a refusal or a warning, and `reports` words it.
"""
