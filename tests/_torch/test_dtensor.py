"""What global tensors assume of torch's private APIs."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import onemesh as om
from onemesh._torch import autograd, dtensor


def _spec(mesh, placement, *shape):
    return dtensor.spec(mesh, (placement,), shape, torch.empty(shape).stride(), torch.float32)


def test_a_wrapper_takes_another_geometry():
    mesh = dtensor.unconnected_mesh("cpu", [0], 0)
    wrapper = dtensor.new_dtensor(
        DTensor, torch.ones(2, 3), _spec(mesh, Replicate(), 2, 3), requires_grad=False
    )
    dtensor.set_geometry(wrapper, (1, 3, 2), (6, 1, 3))
    assert (wrapper.shape, wrapper.stride()) == ((1, 3, 2), (6, 1, 3))


def test_a_write_below_autograd_can_be_counted():
    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            x.add_(1)
            with dtensor.counting_writes():
                y.add_(1)
            return op(*args, **kwargs or {})

    x, y = torch.ones(2), torch.ones(2)
    with Writes():
        torch.ones(1)
    assert (autograd.writes(x), autograd.writes(y)) == (0, 1)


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
