"""Run a script at its real size on fake tensors, and say whether it fits its GPUs and how long a step takes.

`attempts.py` starts the script's process, in which `dry_run.py` sets up virtual GPUs and counts the steps.
Each operator passes `fake_mode.py`, which enters its memory and its work in a `Recording`. `analysis.py`
makes an `Answer` of that, and `describe.py` words it.
"""
