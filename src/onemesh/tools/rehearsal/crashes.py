"""Tell what ended a process: a device fault, a limit of the rehearsal, or some other error.

It reads tracebacks as text, because that is how they come out of replicas, workers and spawned ranks.
"""

import dataclasses
import re

from onemesh._util import callsite
from onemesh._util.callsite import place
from onemesh.job.monitor.failure import LOST_PEER
from onemesh.job.monitor.hints import hint_for
from onemesh.tools.limits import LIMIT_HINT
from onemesh.tools.rehearsal.events import Event, Process
from onemesh.tools.rehearsal.findings import Finding

_FRAME = re.compile(r'^[\s|]*File "(.+)", line (\d+)', re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:\w+\.)*([A-Z]\w*(?::.*)?)$", re.MULTILINE)
_GPU_PACKAGES = (
    "apex|bitsandbytes|causal_conv1d|cuda|cupy|flash_attn|mamba_ssm|pycuda|pynvml|transformer_engine|xformers"
)
_LIMITS = {
    "A Triton kernel": r"No module named 'triton|-packages/triton/|TritonMissing|0 active drivers",
    "A package that needs a real GPU": rf"No module named '({_GPU_PACKAGES})\w*['.]|NVMLError|nvidia-smi'",
    "A CUDA extension": r"CUDA_HOME|nvcc|lib(cuda|cudart|cublas|nvrtc|c10_cuda|torch_cuda|nvidia-ml)\w*\.so"
    r"|must be a CUDA tensor|is_cuda\(\)",
    "An operator that torch has for CUDA alone": r"with arguments from the '\w*(CPU|CUDA)' backend"
    r"|not implemented for '(Half|ComplexHalf|BFloat16|Float8\w+)'|not implemented on the CPU",
    "A direct call to CUDA": r"not (compiled|linked) with (CUDA|support for cuda)"
    r"|no NVIDIA driver|CUDA driver"
    r"|'torch\._C' has no attribute '_(cuda|cudnn|nccl)|dummy base class|ATen_cuda library"
    r"|'VirtualGpuProperties' object has no attribute",
    "A feature of NCCL that gloo lacks": r"(Backend gloo|ProcessGroupGloo) does not (support|implement)"
    r"|with Gloo",
}
_HINTS = {
    r"(?s)Caught StopIteration in replica": "replicas of nn.DataParallel have no parameters(); "
    "om.DataParallel's do",
    r"(?s)in gather_map.*is not iterable": "nn.DataParallel gathers only tensors; "
    "om.DataParallel gathers numbers too",
}


def causes(processes: list[Process]) -> list[Finding]:
    """One finding for each distinct thing that ended a process, the earliest first."""
    events = [(process, event) for process in processes for event in process.events]
    events.sort(key=lambda pair: pair[1]["time"])
    faults = [(process, event) for process, event in events if event["event"] == "fault"]
    crashes = [(process, event["text"]) for process, event in events if event["event"] == "crash"]
    crashes = [crash for crash in crashes if not LOST_PEER.search(crash[1])] or crashes[:1]
    found: list[tuple[Process, Finding]] = []
    for process, text in crashes:
        behind = [(owner, from_fault(event)) for owner, event in faults if _caused(event, text)]
        if behind or not (found and "ChildFailedError" in text):  # torchrun's own error adds nothing
            found += behind or [(process, from_traceback(text))]
    return merged(found)


def _caused(fault: Event, text: str) -> bool:
    return (f"{fault['message']} ({fault['where']})" if fault["where"] else fault["message"]) in text


def from_fault(event: Event) -> Finding:
    """The finding for a fault that a virtual GPU raised."""
    names = [field.name for field in dataclasses.fields(Finding)]
    return Finding(**{name: event[name] for name in names if name in event})


def from_traceback(text: str) -> Finding:
    """The finding for an exception that no virtual GPU raised."""
    frames = list(_FRAME.finditer(text))
    blamed = max(reversed(frames), key=lambda frame: callsite.owner(frame[1]), default=None)
    where = place(blamed[1], int(blamed[2])) if blamed and callsite.owner(blamed[1]) else None
    tail = text[frames[-1].start() :] if frames else text
    match = _EXCEPTION.search(tail)
    message = match[1] if match else tail.strip().rpartition("\n")[2]
    # The frames' files and the exception, but no line of source, which may say anything.
    evidence = "\n".join(line for line in tail.splitlines() if not line.startswith("    "))
    for what, pattern in _LIMITS.items():
        if re.search(pattern, evidence):
            return Finding("limit", f"{what} cannot be rehearsed ({message[:200]})", where, LIMIT_HINT)
    own = (hint for sign, hint in _HINTS.items() if re.search(sign, text))
    return Finding("error", message, where, next(own, hint_for(message)) or None)


def merged(found: list[tuple[Process, Finding]]) -> list[Finding]:
    """Findings that differ only in a GPU's number are one, with all its ranks."""
    distinct: dict[tuple[str, str | None, str], Finding] = {}
    for process, finding in found:
        key = (finding.kind, finding.where, re.sub(r"cuda:\d+", "cuda", finding.message))
        kept = distinct.setdefault(key, finding)
        if process.rank is not None:
            kept.ranks = sorted({*kept.ranks, process.rank})
    return list(distinct.values())
