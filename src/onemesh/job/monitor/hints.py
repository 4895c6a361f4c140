"""Cures for errors whose cause is known."""

import re

# The kind of call in which ranks read or sum a sharded tensor, and the cure for one that only some make.
READ = "a read of all ranks' rows"
LONE_READ = (
    "a batch's tensors are sharded among the ranks, so all must read them: take `x = run.gather(x)` or "
    "compute the figure on all ranks, above the `if`, and use it on one. Or a `continue` or `break` was "
    "taken by some ranks only"
)
LESS_MEMORY = (
    "cut each batch into parts with `run.microbatches(batch, size)`, which gives the same gradient; "
    'or use `precision="bf16"`, or `run.model(net, shard=True)`. `onemesh fit --search` finds'
)
CRASH = (
    "native code crashed in the last call shown. `onemesh doctor` checks that torch and its libraries fit."
)
KILLED = (
    "every rank and loader worker holds its own copy of what it loads: use fewer of them, "
    "`run.microbatches`, or `shard=True`."
)

_HINTS = (
    (
        r"to be on the same device|(Input|weight) type \(.*\) .*should be the same"
        r"|either on cpu or on the same",
        "a tensor kept as a plain attribute does not move with its module; use register_buffer. "
        "Make new tensors with `device=x.device`.",
    ),
    (
        r"(?i:insufficient|unable to (allocate|write to)|out of) .*(shared memory|shm|</torch_)|Bus error",
        "loader workers pass batches through /dev/shm, which is full; enlarge it "
        "(`docker run --shm-size=8g`) or use fewer workers.",
    ),
    (
        r"DataLoader worker \(pid",
        "a loader worker died. If it was killed, the machine probably ran out of memory: use fewer workers. "
        "`num_workers=0` shows an error of the data set in the rank itself.",
    ),
    (
        r"OutOfMemoryError|out of memory|^MemoryError|can't allocate memory|Unable to allocate",
        f"{LESS_MEMORY} settings that fit, without a GPU.",
    ),
    (
        r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match|invalid tensor size at index"
        r"|Input tensor at index \d+ has invalid shape|Gather got an input of invalid size"
        r"|All tensor operands to scatter/gather must have the same",
        "the tensors to gather or reduce differ in shape. `run.gather` and `om.DataParallel` pad them; "
        "torch's own need one shape on all ranks.",
    ),
    (
        r"[Aa]ddress already in use|EADDRINUSE",
        "another job holds that port. Choose another, or start the script with `onemesh run`, "
        "which picks a free one.",
    ),
    (
        r"got mixed torch\.Tensor and DTensor",
        "outside its module's forward, a weight under `fully_shard` is a DTensor. Take "
        "`weight.full_tensor()` there, on all ranks, or move the code into `forward`; and give an optimizer "
        "that also has plain parameters `foreach=False`.",
    ),
    (
        r"FSDP does not support deepcopy",
        "copy the model before `fully_shard`, and shard the copy too; or shard it with "
        "`run.model(model, shard=True)`, whose models can be copied.",
    ),
    (r"Too many open files", "raise the limit with `ulimit -n 65536` before you start the job."),
    (
        r"(?s)NCCL.*Cuda failure.*(invalid device ordinal|invalid argument)|nvmlDeviceGetHandleByPciBusId",
        "NCCL cannot reach the other GPUs of this machine, as when SLURM hides them from each task. Ask for "
        "`--gpus-per-node`, and leave out `--gpus-per-task` and `--gpu-bind`.",
    ),
    (
        r"Duplicate GPU detected|invalid device ordinal",
        "each rank needs a GPU of its own; use `run.device`, and no more ranks than the machine has GPUs.",
    ),
    (
        r"Cannot re-initialize CUDA in forked subprocess",
        "a loader worker cannot use the GPU: keep the data set on the CPU. "
        "If this is the rank itself, set ONEMESH_START=spawn.",
    ),
    (
        r"Timed out waiting \d+ms|Watchdog caught collective operation timeout",
        "the script's own process group ran into its timeout; raise that in `init_process_group`, "
        "or leave the group to `om.Run`, which waits for a rank that is working.",
    ),
)


def hint_for(message: str) -> str:
    """What to do about an error with this text; empty if its cause is not known."""
    return next((hint for pattern, hint in _HINTS if re.search(pattern, message)), "")
