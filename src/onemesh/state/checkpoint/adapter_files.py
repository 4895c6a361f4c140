"""A PEFT model's two halves, the base and the adapter, each of which has files of its own."""

import os
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from onemesh._torch import compiler
from onemesh._util.shards import is_shard
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import strict_json
from onemesh.state.checkpoint.all_ranks import AllRanks
from onemesh.state.checkpoint.weights_save import refuse_nan_over
from onemesh.state.storage.files import Place

_KIND = "run.save_adapter"
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")
_WRAPPING = re.compile(
    r"^(_orig_mod\.)?base_model\.(model\.)?|(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\."
)


def halves(model: nn.Module, keys: Collection[str]) -> list[tuple[nn.Module, dict[str, str]]]:
    """For the base and for the active adapter: the model that names its files, and each key's name there."""
    peft: Any = compiler.unwrap(model)
    if not hasattr(type(peft), "get_base_model"):
        return []
    base = {key: _WRAPPING.sub("", key) for key in keys}
    base = {key: name for key, name in base.items() if peft.peft_config.keys().isdisjoint(name.split("."))}
    own = re.compile(rf"\.(modules_to_save\.)?{re.escape(str(peft.active_adapter))}(?=\.|$)")
    adapter = {key: own.sub("", key).removeprefix("_orig_mod.") for key in keys if own.search(key)}
    adapter = {key: re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", name) for key, name in adapter.items()}
    return [(peft.get_base_model(), base), (peft, adapter)]


def other_scales(model: nn.Module, folder: Place) -> list[str]:
    """How an adapter's folder scales its weights otherwise than the model does. No shape shows that."""
    peft: Any = compiler.unwrap(model)
    if not (hasattr(type(peft), "get_base_model") and (folder / _CONFIG).is_file()):
        return []
    saved, live = strict_json.read(folder / _CONFIG, strict_json.SETTINGS), peft.active_peft_config
    with strict_json.validating(folder / _CONFIG, "config of an adapter"):
        pairs = {name: (saved.get(name), getattr(live, name)) for name in _SCALES if hasattr(live, name)}
    return [
        f"{name} is {theirs!r:.60} in {_CONFIG}, but {ours!r:.60} here"
        for name, (theirs, ours) in pairs.items()
        if (theirs or None) != (ours or None)
    ]


def save_adapter(job: Job, model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Have PEFT write its files to a temporary folder, and copy each to `folder` atomically."""
    peft: Any = compiler.unwrap(model)
    if not hasattr(type(peft), "get_base_model"):
        raise InvalidArgumentError(
            f"{_KIND} takes a PEFT model, not a {type(peft).__name__}",
            hint="pass what `get_peft_model` returned; `run.save_weights` writes any other model",
        )
    ranks = AllRanks(job, _KIND)
    target = ranks.resolve(folder)
    refuse_nan_over(ranks, peft, [target / _WEIGHTS])
    state = {
        key: value.full_tensor()
        if is_shard(value) and not peft.peft_config.keys().isdisjoint(key.split("."))
        else value
        for key, value in peft.state_dict().items()
    }
    with tempfile.TemporaryDirectory() as draft:
        # On all ranks, since PEFT may add the embeddings, which it gathers itself.
        ranks.run(lambda: peft.save_pretrained(draft, is_main_process=not job.rank, state_dict=state))
        ranks.on_main(lambda: _copy_folder(Path(draft), target))


def _copy_folder(source: Path, target: Place) -> None:
    if target.is_file():
        raise InvalidArgumentError(f"{_KIND} writes a folder, but {target} is a file")
    target.mkdir()
    for path in sorted(source.iterdir()):
        if path.is_dir():
            _copy_folder(path, target / path.name)
        elif path.name != "README.md" or not (target / path.name).stat():  # the user may have written in it
            (target / path.name).overwrite(path.read_bytes())
    target.sync_folder()
