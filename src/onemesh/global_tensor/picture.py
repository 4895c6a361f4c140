"""Draw which rank holds what."""

from onemesh._util.wording import name_ranks
from onemesh.global_tensor.layouts import Box, Layout
from onemesh.global_tensor.sbp import partial_sum, show


def describe(layout: Layout) -> str:
    """One line: shape, dtype, sbp and placement."""
    dtype = str(layout.dtype).removeprefix("torch.")
    return f"{list(layout.shape)} {dtype}, {show(layout.sbp)} on {layout.mesh.placement}"


def draw(layout: Layout) -> str:
    """A table with a cell for each box. The first split dim runs down, unless it is the last of several."""
    cut = sorted({entry.dim for entry in layout.sbp if entry.dim is not None})
    across = cut[-1:] if len(cut) > 1 or (cut and cut[0] == len(layout.shape) - 1 > 0) else []
    down = [dim for dim in cut if dim not in across]

    terms: dict[Box, dict[tuple[int, ...], list[int]]] = {}
    idle = []
    for (rank, coordinate), box in zip(layout.mesh.placement.coordinates.items(), layout.boxes, strict=True):
        if any(box[dim][0] == box[dim][1] for dim in cut):
            idle.append(rank)
        else:
            term = tuple(i for i, entry in zip(coordinate, layout.sbp, strict=True) if entry is partial_sum)
            terms.setdefault(box, {}).setdefault(term, []).append(rank)

    def label(box: Box, dims: list[int]) -> str:
        parts = [
            f"{box[dim][0]}:{box[dim][1]}" if dim in dims else ":" for dim in range(max(dims, default=-1) + 1)
        ]
        return f"[{', '.join(parts)}]" if parts else ""

    table: dict[str, dict[str, str]] = {}
    for box in sorted(terms):
        table.setdefault(label(box, down), {})[label(box, across)] = " + ".join(
            map(name_ranks, terms[box].values())
        )
    lines = [describe(layout), *(_grid(table) if table else [])]
    if idle:
        lines.append(f"nothing on {name_ranks(idle)}")
    return "\n".join(lines)


def _grid(table: dict[str, dict[str, str]]) -> list[str]:
    columns = next(iter(table.values()))
    widths = {name: max(len(name), *(len(row[name]) for row in table.values())) for name in columns}
    margin = max(len(name) + 1 if name else 0 for name in table)

    def rule(left: str, middle: str, right: str) -> str:
        return " " * margin + left + middle.join("─" * (width + 2) for width in widths.values()) + right

    lines = [(" " * margin + "".join(f"  {name:{width}} " for name, width in widths.items())).rstrip()]
    for number, (name, row) in enumerate(table.items()):
        lines.append(rule(*("├┼┤" if number else "┌┬┐")))
        lines.append(
            f"{name:{margin}}│" + "".join(f" {row[column]:{width}} │" for column, width in widths.items())
        )
    return [line for line in lines if line] + [rule(*"└┴┘")]
