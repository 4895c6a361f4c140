"""Word an answer, with a picture of memory over the step, and make the command's report of it."""

import itertools
import textwrap
from typing import Any

from onemesh.tools.fit.answer import Answer, Question, Refusal, Settings
from onemesh.tools.fit.gpus import COMPARED, CONTEXT, MARGIN, MIB, TIME_ERRORS, size
from onemesh.tools.report import Finding, Report
from onemesh.tools.spread import undivided

_MARKS = {"weights": "W", "optimizer": "O", "other": "+", "gradients": "G", "activations": ":"}
_ROWS, _GATHERS = 10, 6
_BULLET = textwrap.TextWrapper(110, "  - ", "    ", break_long_words=False, break_on_hyphens=False)
_EXPANDABLE = "PYTORCH_ALLOC_CONF=expandable_segments:True"
# The keys of an answer that each option of a search has.
_LISTED = ("allocated", "reserved", "marginal", "flops", "sent", "copied", "hours", "dollars")
_LISTED_TIMES = ("step_seconds", "compute_seconds", "waiting_seconds", "mfu")
_PHASES = {"forward": "", "backward": "backward of ", "optimizer": "the optimizer's part of "}


def _flops(count: float) -> str:
    """`1.2 TFLOP`."""
    for unit, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M")):
        if count >= unit:
            return f"{count / unit:.1f} {prefix}FLOP"
    return f"{count:.0f} FLOP"


def _duration(seconds: float) -> str:
    """`250 ms`."""
    value, unit = (seconds * 1000, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:,.0f} {unit}" if value >= 99.95 else f"{value:#.3g} {unit}"


def _dollars(amount: float) -> str:
    return f"${amount:,.{2 if amount < 100 else 0}f}"


def _machines(answer: Answer) -> str:
    """`8 x h100`."""
    return f"{answer.ranks} x {answer.gpu}"


def _picture(answer: Answer) -> list[str]:
    def mark(moment: dict[str, Any], height: float) -> str:
        tops = itertools.accumulate(moment["parts"][part] for part in _MARKS)
        return next((sign for sign, top in zip(_MARKS.values(), tops, strict=True) if top >= height), " ")

    labels = {_ROWS: size(answer.allocated), _ROWS // 2: size(answer.allocated / 2)}
    lines = [" " * 11 + " " * [moment["peak"] for moment in answer.timeline].index(True) + "v"]
    for row in range(_ROWS, 0, -1):
        marks = "".join(mark(moment, (row - 0.5) * answer.allocated / _ROWS) for moment in answer.timeline)
        lines.append(f"{labels.get(row, ''):>9} |{marks}".rstrip())
    axis = ""
    for phase, moments in itertools.groupby(moment["phase"] for moment in answer.timeline):
        width = len(list(moments))
        axis += (f"|{phase}" if width > len(phase) else f"|{phase[0]}")[:width].ljust(width)
    return [*lines, f"{'':>11}{axis}".rstrip()]


def _largest(answer: Answer) -> list[str]:
    shapes = [
        f"{row['count']} x " * (row["count"] > 1) + f"{row['dtype']}{row['shape']}" for row in answer.largest
    ]
    lines, width = [], max(map(len, shapes))
    for row, shape in zip(answer.largest, shapes, strict=True):
        source = f"{row['operator']} at {row['where']}"
        if row["name"]:
            source = row["name"] + " and others" * (row["count"] > 1)
        lines.append(f"  {size(row['bytes']):>10}  {row['part']:<11}  {shape:<{width}}  {source}")
    return lines


def _time(answer: Answer, question: Question) -> list[str]:
    timing = answer.timing
    if timing.step_seconds is None:
        return ["A size tells no speed: name a card with --gpu, to get a step's time and cost."]
    compute, waiting = (_duration(part or 0) for part in (timing.compute_seconds, timing.waiting_seconds))
    lines = [
        f"A step {'takes' if answer.fits else 'would take'} {_duration(timing.step_seconds)}: {compute} of "
        f"compute, and {waiting} of waiting for other GPUs and the host. The MFU is {timing.mfu:.0%}."
    ]
    if answer.hours is not None:
        cost = "" if answer.dollars is None else f", and cost {_dollars(answer.dollars)}"
        lines.append(
            f"{question.total_steps:,} steps take {answer.hours:,.{1 + (answer.hours < 1)}f} hours{cost}."
        )
    elif question.price is not None:
        lines.append(
            f"1,000 steps cost {_dollars(timing.step_seconds / 3.6 * answer.ranks * question.price)}."
        )
    usual, worst = TIME_ERRORS
    lines.append(
        f"On published runs of language models on A100s and H100s, such a time was off by {usual:.0%} at the "
        f"median, and by {worst:.0%} at worst."
    )
    if answer.gpu not in COMPARED:
        lines.append(f"It has not been compared with any on a {answer.gpu}.")
    lines = [*textwrap.wrap(" ".join(lines), 110), "", "The costliest lines, with their backward:"]
    return lines + [
        f"  {_duration(row['seconds']):>10}  {row['where']}, mostly {row['operator'].strip('_')}"
        for row in timing.lines
    ]


def _gathers(answer: Answer) -> list[str]:
    large = [row for row in answer.gathers if row["bytes"] >= MIB][:_GATHERS]
    rows = [
        f"  {size(row['bytes']):>10}  {row['where']}" + f", {row['count']} times" * (row["count"] > 1)
        for row in large
    ]
    return ["", "These lines gather the batch, so that each GPU gets all of a tensor:", *rows] if rows else []


def _chunked(answer: Answer) -> str:
    return f'a loss that is computed in {answer.chunks} chunks, as under "Logits" in the manual\'s mesh.md'


def _hint(answer: Answer) -> str | None:
    if answer.fits:
        if not answer.retries:
            return None
        return (
            "the allocator has to empty its cache, which slows a step and leaves little room; "
            f"{_EXPANDABLE} often avoids that"
        )
    if answer.fits_if_expandable:
        return f"the tensors fit, but not with the gaps between them; it fits under {_EXPANDABLE}"
    if answer.chunks:
        return f"it fits with {_chunked(answer)}"
    if answer.peak["step"] > answer.steps:
        return (
            "the peak follows the steps: evaluate under torch.no_grad(), and move what is kept to the CPU; "
            "in a Trainer, set `eval_accumulation_steps=1`"
        )
    if answer.script.searchable:
        return "`onemesh fit --search` lists the settings with which it fits"
    if not answer.divided:
        return "`onemesh fit --spread --search` lists the options of `spread` with which it fits"
    if 2 * answer.parts["activations"] > answer.allocated:
        return (
            "most is activations: accumulate gradients over smaller batches, or use activation checkpointing"
        )
    return "most is weights, gradients and optimizer state: shard them over more GPUs, as FSDP does"


def _verdict(answer: Answer) -> str:
    """`it fits 8 x h100: 59.7 GiB of 79.1 GiB on each`."""
    verb, need = "fits" if answer.fits else "does not fit", size(answer.reserved + answer.overhead)
    doubt = f". That is marginal: a fit may be {MARGIN:.0%} off" if answer.marginal else ""
    return f"it {verb} {_machines(answer)}: {need} of {size(answer.capacity)} on each{doubt}"


def _describe(answer: Answer, question: Question) -> list[str]:
    lines, peak = [f"onemesh: {_verdict(answer)}", ""], answer.peak
    if not answer.divided:
        warning = undivided.message(answer.ranks, f"onemesh spread -n {answer.ranks}")
        lines.insert(0, f"onemesh: {warning} `onemesh fit --spread` answers for that.")
    rows = [(f"{_MARKS[part]} {part}", answer.parts[part]) for part in answer.parts]
    rows += [("  allocated at the peak", answer.allocated), ("  reserved by the allocator", answer.reserved)]
    others = "CUDA and NCCL" if answer.overhead > CONTEXT else "CUDA itself"
    rows += [(f"  {others}, assumed", answer.overhead)]
    lines += [f"  {name:<28}{size(count):>10}" for name, count in rows]
    when = f"{_PHASES[peak['phase']]}step {peak['step']}"
    if peak["step"] > answer.steps:
        when = "what follows the steps"
    lines += ["", f"The peak is in {when}: {peak['operator']} at {peak['where']}"]
    lines += [*_picture(answer), "", "The largest tensors then:", *_largest(answer)]
    lines += [
        "",
        f"Each step, on each GPU: {_flops(answer.flops)}, {size(answer.sent)} sent to other GPUs, "
        f"{size(answer.copied)} copied to and from the host.",
        *_time(answer, question),
        *_gathers(answer),
        "",
        "Assumed:",
    ]
    return lines + [line for assumption in answer.assumptions for line in _BULLET.wrap(assumption)]


def _settings(answer: Answer) -> dict[str, str]:
    """What to pass to `onemesh spread`; or to `onemesh run`, `run.model` and the loader."""
    settings = answer.script.settings
    mesh = [f"--mesh {settings.mesh}"] * bool(settings.mesh)
    chosen = [name for name in ("shard", "recompute", "offload") if getattr(settings, name)]
    if answer.script.spreads:
        return {"onemesh spread": " ".join([*(f"--{name}" for name in chosen), *mesh])}
    return {
        "onemesh run": "".join(mesh),
        "run.model": ", ".join(f"{name}=True" for name in chosen),
        "run.loader": f"microbatch={settings.microbatch}" if settings.microbatch else "",
    }


def _brief(answer: Answer) -> str:
    whole = [] if answer.script.settings.shard else ["unsharded"]
    return "; ".join(filter(None, [*whole, *_settings(answer).values()]))


def _figures(answer: Answer) -> dict[str, str]:
    seconds = answer.timing.step_seconds
    return {
        "memory": size(answer.reserved + answer.overhead) + " (marginal)" * answer.marginal,
        **({} if seconds is None else {"step": _duration(seconds)}),
        **({} if answer.dollars is None else {"cost": _dollars(answer.dollars)}),
        "compute": _flops(answer.flops),
        "sent": size(answer.sent),
        "copied": size(answer.copied),
    }


def _option(answer: Answer) -> dict[str, Any]:
    """One result of a search, in plain values."""
    figures = answer.as_json()
    return vars(answer.script.settings) | {name: figures[name] for name in (*_LISTED, *_LISTED_TIMES)}


def progress(layout: Settings, result: Answer | Refusal) -> str:
    """What has come of one layout of a search, in a line."""
    if isinstance(result, Refusal):
        return f"cannot run: {f'--mesh {layout.mesh}' if layout.mesh else 'unsharded'}: {result.message}"
    if result.fits:
        return f"fits: {_brief(result)}: {', '.join(list(_figures(result).values())[:2])}"
    cure = f"; it would with {_chunked(result)}" if result.chunks else ""
    return f"does not fit: {_brief(result)}: {size(result.reserved + result.overhead)} or more{cure}"


def _table(given: Answer, options: list[Answer]) -> list[str]:
    """The settings that a search has found to fit."""
    lines = [f"No setting fits {_machines(given)}. It needs more GPUs, larger ones, or shorter rows."]
    if options:
        cells = [_settings(answer) | _figures(answer) for answer in options]
        rows = [list(cells[0]), *([text or "no option" for text in row.values()] for row in cells)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        order = "the least work" if given.timing.step_seconds is None else "the fastest"
        lines = [
            f"These fit {_machines(given)}, {order} first. Memory and work are for one GPU and one step."
        ]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if given.script.spreads:
        lines.append("note: the batch size was kept; a smaller one with accumulation needs less memory")
    elif not given.script.settings.microbatch:
        lines.append(
            "note: microbatches were not tried; give `run.loader` a `microbatch=`, and loop over the parts"
        )
    return lines


def report(answer: Answer | Refusal, question: Question, options: list[Answer] | None = None) -> Report:
    """The command's outcome. `options` are the answers that fit, if there was a search."""
    if isinstance(answer, Refusal):
        told = {"message": answer.message, "where": answer.where, "hint": answer.hint}
        finding = Finding("no-answer", answer.message, answer.where, answer.hint)
        return Report(2, str(answer), [finding], details={"fits": None, **told})
    lines, details, hint = _describe(answer, question), answer.as_json(), None
    if options is not None:
        lines += ["", *_table(answer, options)]
        details["options"] = list(map(_option, options))
    elif hint := _hint(answer):
        lines += ["", f"hint: {hint}"]
    found = [] if answer.fits else [Finding("does-not-fit", _verdict(answer), answer.peak["where"], hint)]
    if answer.fits or options:
        return Report(0, "\n".join(lines), notes=found, details=details)
    return Report(1, "\n".join(lines), found, details=details)
