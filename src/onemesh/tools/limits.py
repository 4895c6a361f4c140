"""The limits that `rehearse`, `check` and `fit` share. Imports no torch."""

MAX_GPUS = 64
LIMIT_HINT = "this is a limit of the rehearsal, not a fault of the script; turn that part off to see the rest"
