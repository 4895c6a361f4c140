"""`onemesh check`: run a script on one rank and on several, and name the line at which they part.

Every script takes the same way, through `pipeline.py`:

1. Run. `runner.py` starts the script in the sandbox, with the `hooks/` that its adapter installs.
2. Record. Each rank leaves a `Trace`. The first run also stores each step's weights and gradients.
3. Compare. Each diagnosis in `findings/` reads the traces, and may ask for further runs. A run that follows
   the first takes over its weights at each step, so that rounding cannot pile up.
4. Report. `reporting.py` words the findings.

With `om.Run`, one rank records and several follow. A script that divides its data itself has no global batch
until its ranks have read theirs, so there the several record, and one rank follows with their samples joined.
"""
