"""PEFT's adapters on the `meta` device."""

from typing import Any

import torch
from torch import nn

from onemesh.errors import UnimplementedError


def configs_of(root: nn.Module) -> dict[str, Any]:
    """The settings of a model's adapters, by name."""
    return {
        name: config
        for module in root.modules()
        for name, config in vars(module).get("peft_config", {}).items()
    }


def refuse_unless_lora(root: nn.Module) -> None:
    """Other adapters may start from the base's weights, which are loaded later, or skip `meta`."""
    variants = {name for module in root.modules() for name in vars(module).get("lora_variant", ())}
    for name, config in configs_of(root).items():
        plain = getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
        if plain and name not in variants and not getattr(config, "trainable_token_indices", None):
            continue
        if any(p.is_meta and name in path.split(".") for path, p in root.named_parameters()):
            raise UnimplementedError(
                f"of PEFT's adapters only plain LoRA can be added on meta, but {name!r} is another: "
                "its initial values may depend on the base's weights, as those of DoRA and PiSSA do",
                hint="add it after `run.model(base)` and `run.load_weights`, and call `run.model` again",
            )


@torch.no_grad()
def reset(layer: Any, configs: dict[str, Any], new: set[int]) -> None:
    """Set up one of PEFT's layers, once the modules in it that are `new` have ordinary initial values."""
    children = dict(layer.named_children())
    if "original_module" in children and id(children.get("modules_to_save")) in new:
        for copy in children["modules_to_save"].children():
            for ours, theirs in zip(copy.parameters(), children["original_module"].parameters(), strict=True):
                ours.copy_(theirs)
    elif any(id(children.get(name)) in new for name in getattr(type(layer), "adapter_layer_names", ())):
        for name, config in configs.items():
            layer.reset_lora_parameters(name, config.init_lora_weights)
