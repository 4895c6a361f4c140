"""The result of a rehearsal, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass

from onemesh._util.wording import name_ranks
from onemesh.job.monitor.failure import LOST_PEER
from onemesh.tools.rehearsal import crashes
from onemesh.tools.rehearsal.events import Event, Process
from onemesh.tools.rehearsal.findings import Finding, collisions, idle
from onemesh.tools.rehearsal.pairing import Calls
from onemesh.tools.report import Finding as Note
from onemesh.tools.report import Report


@dataclass
class Verdict:
    """What a rehearsal found.

    Attributes:
        gpus: The number of virtual GPUs.
        processes: Who used which of them.
        findings: What would go wrong on real GPUs, and what could not be rehearsed.
        notes: What passed, but was not rehearsed in full.
    """

    gpus: int
    processes: list[Process]
    findings: list[Finding]
    notes: list[Note]

    @property
    def code(self) -> int:
        """0 without a finding, 2 if the rehearsal only met its own limits, and else 1."""
        if not self.findings:
            return 0
        return 2 if all(finding.kind == "limit" for finding in self.findings) else 1

    def report(self) -> Report:
        """What `onemesh rehearse` ends with."""
        usage = [
            {"rank": one.rank, "gpus": [{"gpu": gpu, "where": at} for gpu, at in sorted(one.gpus.items())]}
            for one in self.processes
            if one.gpus or one.rank is not None
        ]
        details = {"gpus": self.gpus, "usage": usage}
        return Report(self.code, str(self), self.findings, self.notes, details)

    def __str__(self) -> str:
        faults = sum(finding.kind != "limit" for finding in self.findings)
        summary = f"{faults or 'no'} finding{'s' * (faults != 1)}"
        if faults < len(self.findings):
            summary += " so far; it could not go on"
        parts = [f"onemesh: rehearsal on {self.gpus} virtual GPU{'s' * (self.gpus > 1)}: {summary}"]
        parts += [_describe(finding) for finding in self.findings]
        parts += [_describe_note(note) for note in self.notes]
        return "\n\n".join([*parts, self._table()]).rstrip()

    def _table(self) -> str:
        rows = [("GPU", "used by", "first at")]
        for gpu in range(self.gpus):
            users: dict[str | None, list[int]] = {}
            lines = []
            for process in self.processes:
                if gpu in process.gpus and process.rank is not None:
                    users.setdefault(process.gpus[gpu], []).append(process.rank)
                elif gpu in process.gpus:
                    lines.append(
                        ("the script" if process is self.processes[0] else "a child", process.gpus[gpu])
                    )
            lines += [(name_ranks(ranks), where) for where, ranks in users.items()]
            rows += [(str(gpu), who, where or "") for who, where in lines or [("nobody", None)]]
        width = max(len(who) for _, who, _ in rows)
        return "\n".join(f"{gpu:<3}  {who:<{width}}  {where}".rstrip() for gpu, who, where in rows)


def _describe(finding: Finding) -> str:
    head = finding.kind + (f" at {finding.where}" if finding.where else "")
    lines = [head + (f" ({name_ranks(finding.ranks)})" if finding.ranks else ""), f"  {finding.message}"]
    return "\n".join(lines + [f"  hint: {finding.hint}"] * bool(finding.hint))


def _describe_note(note: Note) -> str:
    line = f"note: {note.message}" + (f" ({note.where})" if note.where else "")
    return line + (f"\n  hint: {note.hint}" if note.hint else "")


def _out_of_step(processes: list[Process], failure: str | None, lines: Sequence[Event]) -> Finding | None:
    """What a rank has reported itself, or else the call in which some waited when their connection broke."""
    events = sorted((event for process in processes for event in process.events), key=lambda e: e["time"])
    for event in events:
        if event["event"] == "stuck":
            return crashes.from_fault(event)
        if event["event"] == "crash" and not LOST_PEER.search(event["text"]):
            return None
    if failure is None or not (LOST_PEER.search(failure) or "ended while others wait" in failure):
        return None
    calls = Calls()
    for line in lines:
        calls.read(line)
    return calls.abandoned()


def assess(
    processes: list[Process], gpus: int, failure: str | None = None, calls: Sequence[Event] = ()
) -> Verdict:
    """The verdict on what the processes did, and on their collectives.

    `failure` is the launcher's report, if the job failed.
    """
    stuck = _out_of_step(processes, failure, calls)
    findings = [stuck] if stuck else crashes.causes(processes)
    events = [(process, event) for process in processes for event in process.events]
    caught = crashes.merged(
        [(by, crashes.from_fault(event)) for by, event in events if event["event"] == "fault"]
    )
    notes: list[tuple[str, str, str | None, str | None]] = [
        (event.get("kind", "not-rehearsed"), event["message"], event["where"], None)
        for _, event in events
        if event["event"] in ("note", "nested")
    ]
    if failure is not None and not findings:  # the script ended itself, or was killed
        headline = failure.partition("\n")[0].removeprefix("onemesh: ")
        findings = caught[-1:] if caught and "exited" in headline else [Finding("error", headline)]
    seen = {event["event"] for _, event in events}
    if "optimizer" in seen and "backward" not in seen and not findings:
        message = "the script made an optimizer but ran no backward, so no training step was rehearsed"
        hint = "if it resumed a finished run, give it another checkpoint folder"
        notes.append(("not-rehearsed", message, None, hint))
    raised = {(finding.kind, finding.where) for finding in findings}
    notes += [
        ("caught", f"the script caught this: {fault.message}", fault.where, None)
        for fault in caught
        if (fault.kind, fault.where) not in raised
    ]
    # A job that stopped early may not have reached its GPUs yet, and one with its own needs none of these.
    findings += collisions(processes) + ([] if findings or "nested" in seen else idle(processes, gpus))
    findings += crashes.merged([(by, crashes.from_fault(e)) for by, e in events if e["event"] == "finding"])
    return Verdict(gpus, processes, findings, [Note(*note) for note in dict.fromkeys(notes)])
