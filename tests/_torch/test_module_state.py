import torch
from state.checkpoint.support import Net, shard
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import onemesh as om
from onemesh._torch import foreach, module_state


def test_plain_names_undo_torchs_wrappers():
    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)), torch.compile(nn.PReLU(), backend="eager"))
    names = [name for name, _ in nn.ModuleDict({"module": inner}).named_parameters()]
    assert module_state.plain_names(names) == ["0.weight", "0.bias", "1.weight"]
    assert module_state.plain_names(["module.a", "my_orig_mod.b"]) == ["module.a", "my_orig_mod.b"]


def test_persistent_tensors_are_those_of_the_state_dict():
    model = Net()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    found, expected = module_state.persistent_tensors(model), model.state_dict(keep_vars=True)
    assert [(name, id(t)) for name, t in found.items()] == [(name, id(t)) for name, t in expected.items()]


def test_a_change_detector_sees_what_is_replaced_added_or_deleted():
    for change in (
        lambda model: setattr(model, "shift", model.shift.clone()),
        lambda model: setattr(model.body[1], "new", nn.Parameter(torch.ones(1))),
        lambda model: setattr(model.head, "new", nn.Parameter(torch.ones(1))),
        lambda model: delattr(model.head, "bias"),
        lambda model: model.body.__setitem__(1, nn.Tanh()),
    ):
        model = Net()
        detector = module_state.ChangeDetector(model)
        assert not detector.changed()
        change(model)
        assert detector.changed()


def test_only_a_users_hook_or_override_counts_as_custom_loading():
    class Overrides(nn.Module):
        def _load_from_state_dict(self, *args):
            pass

    before, after = Net(), Net()
    before.gate.register_load_state_dict_pre_hook(lambda *args: None)
    after.gate.register_load_state_dict_post_hook(lambda *args: None)
    assert all(map(module_state.customises_loading, [before, after, nn.Sequential(Overrides())]))
    assert not module_state.customises_loading(nn.BatchNorm1d(1))
    assert om.launch(lambda: module_state.customises_loading(shard(Net())), 2) == [False, False]


def test_foreach_acts_on_each_pair():
    targets = [torch.zeros(1), torch.zeros(2)]
    foreach.copy_(targets, [torch.ones(1), torch.ones(2) * 5])
    foreach.lerp_(targets, [torch.ones(1) * 5, torch.ones(2)], 0.25)
    assert torch.cat(targets).tolist() == [2, 4, 4]
