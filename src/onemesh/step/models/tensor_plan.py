"""Decide which weights the `tensor` axis splits. A poor plan costs gathers, and never a wrong number."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from onemesh._util.wording import some
from onemesh.errors import InvalidArgumentError
from onemesh.tensor.owners import Owners, Placement

COLUMNS, ROWS = "columns", "rows"
_EXAMPLE = 'as in `tensor_plan={"*.up": "columns", "*.down": "rows"}`'
_OPENS = re.compile(r"(^|_|^w)(q|k|v|kv|qkv|query|key|value|gate|up)($|_)", re.IGNORECASE)
_HEADS = re.compile(r"(n|num)?_?(attention_|kv_|key_value_|local_)?heads?")
_HEAD_SIZE = re.compile(r"(attention_)?head_(dim|size)|(d|dim)_head|key_value_proj_dim")


class Cut(NamedTuple):
    """`dim` consists of `runs` equal runs, such as q, k and v, and each rank holds its share of each."""

    dim: int
    runs: int = 1

    def placement(self, size: int, ranks: int) -> Placement:
        """For a dim of that `size`."""
        return Placement(self.dim, Owners.even(size // self.runs, ranks).merged(self.runs, 1))


class _Linear(NamedTuple):
    """A linear layer. `outer` stands at `path`, and is `module` or the adapter around it."""

    path: str
    module: nn.Module
    outer: nn.Module
    inputs: int
    outputs: int

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def is_beside(self, other: "_Linear", inputs: int, outputs: int) -> bool:
        """Whether it is in the same module as `other`, and has these sizes."""
        return (self.parent, self.inputs, self.outputs) == (other.parent, inputs, outputs)


@dataclass
class TensorPlan:
    """The `cuts` of parameters by module and name, and what to tell the user of them."""

    cuts: dict[tuple[nn.Module, str], Cut] = field(default_factory=dict)
    heads: list[nn.Module] = field(default_factory=list)  # stored whole, but used by columns
    split: dict[str, list[str]] = field(default_factory=dict)  # paths by style
    whole: dict[str, list[str]] = field(default_factory=dict)  # paths by reason

    def __str__(self) -> str:
        lists = [*self.split.values(), *self.whole.values()]
        uses = Counter(pattern for paths in lists for pattern in set(map(_pattern, paths)))

        def told(paths: list[str]) -> str:
            """A `*` stands for all numbers, so layers that fare otherwise are named one by one."""
            return _braced([_pattern(path) if uses[_pattern(path)] == 1 else path for path in paths])

        split = "; ".join(f"by {style} {told(paths)}" for style, paths in self.split.items())
        whole = "; ".join(f"{told(paths)}{why}" for why, paths in self.whole.items())
        return f"splits {split or 'nothing'}" + (f". Not split: {whole}" if whole else "")


def make(root: nn.Module, blocks: Mapping[str, nn.Module], given: Any, ranks: int) -> TensorPlan:
    """The plan for `ranks` along `tensor`: that `given`, else the model's own, else one from its blocks."""
    layers = list(_linear_layers(root))
    styles = _from_transformers(root, layers) if given is None else read(given, root)
    if given is None:
        for path, block in {**blocks, "": root}.items():
            inside = list(_linear_layers(block, path)) if path or not styles else []
            if not any(layer.path in styles for layer in inside):
                styles |= _from_structure(inside)
    plan, heads = TensorPlan(), _logit_layers(root, layers, blocks) if given is None else []
    styles |= {layer.path: COLUMNS for layer in heads}
    uses = Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))
    others = [layer for layer in layers if layer.path in styles and layer not in heads]
    for group in [*_groups(others, styles), *([head] for head in heads)]:
        runs = {layer.path: _runs(layer, group, styles) for layer in group}
        why = _obstacle(root, group, styles, runs, ranks, uses)
        for layer in group:
            if why and layer in heads and type(layer.module) is nn.Linear:
                plan.split.setdefault(COLUMNS, []).append(layer.path)
                plan.heads.append(layer.module)
            elif why:
                plan.whole.setdefault(f" ({why})", []).append(layer.path)
            else:
                plan.split.setdefault(styles[layer.path], []).append(layer.path)
                plan.cuts.update(_cuts(layer, styles[layer.path], runs[layer.path]))
    known = {id(module) for layer in layers if layer.path in styles for module in layer.outer.modules()}
    for path, module in root.named_modules():
        for name, parameter in module.named_parameters(prefix=path, recurse=False):
            if parameter.dim() > 1 and id(module) not in known:
                plan.whole.setdefault("", []).append(name.removesuffix(".weight"))
    return plan


def read(given: Any, root: nn.Module) -> dict[str, str]:
    """The style of each layer that `tensor_plan=` names."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"tensor_plan must be a dict, not a {type(given).__name__}", hint=_EXAMPLE)
    paths, styles = [layer.path for layer in _linear_layers(root)], dict[str, str]()
    for pattern, style in given.items():
        if style not in (COLUMNS, ROWS):
            raise InvalidArgumentError(
                f"tensor_plan splits by 'columns' or 'rows', but gives {pattern!r} {style!r}", hint=_EXAMPLE
            )
        matches = [path for path in paths if _matches(path, str(pattern))]
        if not matches:
            present = list(dict.fromkeys(map(_pattern, paths)))
            raise InvalidArgumentError(
                f"tensor_plan names {pattern!r}, which matches no linear layer of this {type(root).__name__}",
                hint=f"it has {some(present)}" if present else "it has none",
            )
        styles |= dict.fromkeys(matches, str(style))
    return styles


def is_transposed(module: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`: a linear layer whose weight is `[inputs, outputs]`."""
    return type(module).forward.__qualname__ == "Conv1D.forward" and hasattr(module, "nf")


def _linear_layers(module: nn.Module, path: str = "") -> Iterator[_Linear]:
    """torch's, GPT-2's transposed ones and those in PEFT's wrappers, in the order in which they were made."""
    inner = module
    while isinstance(base := dict(inner.named_children()).get("base_layer"), nn.Module):
        inner = base
    weight = dict(inner.named_parameters(recurse=False)).get("weight")
    if weight is not None and weight.dim() == 2 and (isinstance(inner, nn.Linear) or is_transposed(inner)):
        inputs, outputs = weight.shape if is_transposed(inner) else weight.shape[::-1]
        yield _Linear(path, inner, module, inputs, outputs)
    elif not isinstance(module, nn.MultiheadAttention):  # it reads its layers' weights as wholes
        for name, child in module.named_children():
            yield from _linear_layers(child, f"{path}.{name}" if path else name)


def _matches(path: str, pattern: str) -> bool:
    """A pattern may leave out the front of the path, which a wrapper lengthens."""
    return fnmatch.fnmatchcase(f".{path}", f"*.{pattern.removeprefix('*.')}")


def _from_transformers(root: nn.Module, layers: list[_Linear]) -> dict[str, str]:
    """What the Hugging Face models in `root` say of themselves."""
    styles: dict[str, str] = {}
    for prefix, module in root.named_modules():
        own = vars(module).get("_tp_plan") or getattr(type(module), "_tp_plan", None)
        for pattern, style in own.items() if isinstance(own, Mapping) else ():
            if kind := COLUMNS if "colwise" in str(style) else ROWS if "rowwise" in str(style) else None:
                full = f"{prefix}.{pattern}".lstrip(".")
                styles |= {layer.path: kind for layer in layers if fnmatch.fnmatchcase(layer.path, full)}
    return styles


def _logit_layers(root: nn.Module, layers: list[_Linear], blocks: Mapping[str, nn.Module]) -> list[_Linear]:
    """The layers that give logits for a vocabulary, which are a language model's largest tensors."""
    tables = {(x.embedding_dim, x.num_embeddings) for x in root.modules() if isinstance(x, nn.Embedding)}
    outside = [layer for layer in layers if not layer.path.startswith(tuple(f"{path}." for path in blocks))]
    return [
        layer
        for layer in outside
        if (layer.inputs, layer.outputs) in tables and layer.inputs != layer.outputs
    ]


def _from_structure(layers: list[_Linear]) -> dict[str, str]:
    """Layers that read a block's width are split by columns, and the one that leads back to it by rows."""
    styles: dict[str, str] = {}
    opened: list[_Linear] = []
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        repeats = following and following.is_beside(layer, layer.outputs, layer.outputs)
        ambiguous = _OPENS.search(layer.name) or (repeats and layer.inputs == layer.outputs)
        if opened and layer.outputs == opened[0].inputs and not ambiguous:
            wide = [each for each in opened if 2 * each.outputs > layer.inputs or _OPENS.search(each.name)]
            wide = [each for each in wide if each.outputs % layer.inputs == 0 or _OPENS.search(each.name)]
            styles |= {each.path: COLUMNS for each in wide} | ({layer.path: ROWS} if wide else {})
            # As in `w2(silu(w1(x)) * w3(x))`, where the last to be made is not the last to run.
            if (
                following is layers[-1]
                and wide
                and following.is_beside(wide[0], wide[0].inputs, wide[0].outputs)
            ):
                styles[following.path] = COLUMNS
            opened = []
        else:
            opened.append(layer)
    return styles


def _groups(layers: list[_Linear], styles: dict[str, str]) -> Iterable[list[_Linear]]:
    """Each layer that is split by rows, after those split by columns that feed it."""
    groups = {layer.path: [layer] for layer in layers if styles[layer.path] == ROWS}
    closers = [(at, layer) for at, layer in enumerate(layers) if layer.path in groups]
    for at, layer in enumerate(layers):
        if styles[layer.path] == COLUMNS:
            before = [closer for place, closer in closers if place < at][-1:]
            after = [closer for place, closer in closers if place > at][:1]
            shared = {closer.path: _common_parents(closer, layer) for closer in after + before}
            nearest = max(shared, key=shared.__getitem__) if after or any(shared.values()) else layer.path
            groups.setdefault(nearest, []).insert(-1, layer)
    return groups.values()


def _common_parents(one: _Linear, other: _Linear) -> int:
    """How many modules hold both."""
    return sum(one.path.startswith(other.path[: dot.end()]) for dot in re.finditer(r"\.", other.path))


def _runs(layer: _Linear, group: list[_Linear], styles: dict[str, str]) -> int:
    """How many projections lie side by side in a layer's output: q, k and v, or a gate and its input."""
    last = group[-1]
    if styles[layer.path] == ROWS or styles[last.path] != ROWS or layer.name == "query_key_value":
        return 1  # under that name they lie head by head already
    runs, rest = divmod(layer.outputs, last.inputs)
    return runs if runs in (2, 3) and not rest else 1


def _obstacle(
    root: nn.Module,
    group: list[_Linear],
    styles: dict[str, str],
    runs: dict[str, int],
    ranks: int,
    uses: Counter[int],
) -> str | None:
    """Why a group of layers must stay whole, if it must."""
    widths = [each.inputs if styles[each.path] == ROWS else each.outputs // runs[each.path] for each in group]
    if sum(runs.values()) > 3:  # attention
        owners = {layer.parent: root.get_submodule(layer.parent) for layer in group}.values()
        for name, value in (item for owner in owners for item in vars(owner).items()):
            if type(value) is int and value > 0:
                sized = [width // value for width in widths if width % value == 0]
                counts = [value] if _HEADS.fullmatch(name) else sized if _HEAD_SIZE.fullmatch(name) else []
                for heads in (count for count in counts if count % ranks):
                    return f"{ranks} does not divide its {heads} head{'s' * (heads > 1)}"
    for width in (width for width in widths if width % ranks):
        return f"{ranks} does not divide its width of {width}"
    weights = [p for layer in group for p in layer.module.parameters()]
    if any(hasattr(p, "fsdp_pre_all_gather") for p in weights):  # it would scale each piece by itself
        return "quantized as it is gathered"
    return "tied" if any(uses[id(p)] > 1 for p in weights) else None


def _cuts(layer: _Linear, style: str, runs: int) -> Iterator[tuple[tuple[nn.Module, str], Cut]]:
    """Of LoRA's two layers, the one that touches the split features is split too."""
    adapters = dict(layer.outer.named_children()).get(
        "lora_B" if style == COLUMNS else "lora_A", nn.ModuleDict()
    )
    for module in (layer.module, *(each for each in adapters.children() if isinstance(each, nn.Linear))):
        yield (module, "weight"), Cut(int((style == ROWS) != is_transposed(module)), runs)
        if style == COLUMNS and module.bias is not None:
            yield (module, "bias"), Cut(0, runs)


def _pattern(path: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", path)


def _braced(paths: list[str]) -> str:
    """`layers.*.mlp.{gate,up}`."""
    names: dict[str, dict[str, None]] = {}
    for parent, dot, name in (path.rpartition(".") for path in paths):
        names.setdefault(parent + dot, {})[name] = None
    return ", ".join(
        f"{parent}{{{','.join(own)}}}" if len(own) > 1 else parent + next(iter(own))
        for parent, own in names.items()
    )
