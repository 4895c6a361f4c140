"""What global tensors assume of torch's private APIs."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import onemesh as om
from onemesh._torch import autograd, dtensor

aten = torch.ops.aten


def _spec(mesh, placement, *shape):
    return dtensor.spec(mesh, (placement,), shape, torch.empty(shape).stride(), torch.float32)


def test_rules_answer_without_a_process_group():
    mesh = dtensor.unconnected_mesh("cpu", [1, 0], 0)
    assert tuple(mesh.get_coordinate()) == (1,)
    left, right = _spec(mesh, Shard(1), 4, 6), _spec(mesh, Shard(0), 6, 8)
    assert dtensor.propagate(aten.mm.default, (left, right), {}) == (
        [(Shard(1),), (Shard(0),)],
        [(Partial(),)],
    )
    inputs, _ = dtensor.propagate(aten.cumsum.default, (left, 1), {})
    assert inputs != [(Shard(1),)]
    assert dtensor.propagate(aten._unique2.default, (left,), {}) is None
    assert dtensor.propagate(aten.expand.default, (left, [2, 4, 6]), {}) is None  # it rewrites the size
    assert dtensor.propagate(aten.expand.default, (left, [2, 4, 6]), {}, resized=True)[1] == [(Shard(2),)]


def test_a_wrapper_takes_another_geometry():
    mesh = dtensor.unconnected_mesh("cpu", [0], 0)
    wrapper = dtensor.new_dtensor(
        DTensor, torch.ones(2, 3), _spec(mesh, Replicate(), 2, 3), requires_grad=False
    )
    dtensor.set_geometry(wrapper, (1, 3, 2), (6, 1, 3))
    assert (wrapper.shape, wrapper.stride()) == ((1, 3, 2), (6, 1, 3))


def test_composite_operators_are_told_apart():
    assert dtensor.is_composite(aten.linear.default) and not dtensor.is_composite(aten.mm.default)


def test_autograd_names_the_leaf_and_calls_back_at_its_end():
    leaf, seen = torch.ones(2, requires_grad=True), []

    def hook(_):
        seen.extend([dtensor.accumulating_leaf() is leaf, autograd.backward_id() >= 0])
        dtensor.after_backward(lambda: seen.append(leaf.grad.tolist()))

    leaf.register_hook(hook)
    leaf.sum().backward()
    assert seen == [True, True, [1, 1]]
    assert (dtensor.accumulating_leaf(), autograd.backward_id()) == (None, -1)


def _beside_a_plain_dtensor():
    ours = om.ones(3, placement=om.placement("cpu"), sbp=om.sbp.split(0))
    theirs = DTensor.from_local(torch.ones(2), ours.device_mesh, [Shard(0)])
    assert type(ours) in dtensor.optimizer._foreach_supported_types
    return (
        type(ours + ours).__name__,
        type(theirs + theirs).__name__,
        (theirs + theirs).full_tensor().tolist(),
    )


def test_the_subclass_sees_its_operators_and_other_dtensors_stay_as_they_are():
    assert om.launch(_beside_a_plain_dtensor, 2)[0] == ("GlobalTensor", "DTensor", [2, 2, 2, 2])
