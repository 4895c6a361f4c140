"""The private parts of torch that exactness stands on. FSDP2's are covered by the tests of sharding."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from onemesh._torch import autograd, compiler, foreach
from onemesh._torch.patches import Patches
from onemesh.tensor.random import samplers


def test_the_clock_dates_autograd_nodes():
    x = torch.ones(1, requires_grad=True)
    before = autograd.clock()
    assert (autograd.birth((x * 2).grad_fn), autograd.clock()) == (before, before + 1)


def test_backward_is_told_from_forward():
    x, seen = torch.ones(1, requires_grad=True), [autograd.in_backward()]
    x.register_hook(lambda _: seen.append(autograd.in_backward()))
    x.sum().backward()
    assert seen == [False, True]


@pytest.mark.parametrize("name", [*samplers.SAMPLERS, *samplers.COMPOSITES, "randperm.generator_out"])
def test_each_random_operator_has_a_kernel_to_replace(name):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU")


def test_a_replaced_kernel_is_reached_from_cpp_and_put_back():
    def all_ones(original, x, *args):
        return original(x, 1.0)

    with Patches() as patches:
        patches.kernels({"bernoulli_.float": all_ones}, ["CPU"])
        assert torch.nn.Dropout()(torch.ones(64)).min() == 2
    assert F.dropout(torch.ones(64)).min() == 0


def test_a_patched_function_that_was_imported_meanwhile_goes_back_to_normal():
    with Patches() as patches:
        patches.wrap(F, "relu", lambda original, x: original(-x))
        relu = F.relu
        assert relu(torch.tensor(-1)) == 1
    assert (relu(torch.tensor(-1)), F.relu is relu) == (0, False)


def test_an_uncompiled_function_runs_as_python_inside_a_compiled_one():
    inner = compiler.uncompiled(lambda x: x + torch.compiler.is_compiling())
    assert (
        torch.compile(lambda x: inner(x) + torch.compiler.is_compiling(), backend="eager")(torch.zeros(()))
        == 1
    )
    module = torch.nn.ReLU()
    assert compiler.unwrap(torch.compile(module)) is module


def test_a_leaf_is_known_by_its_node():
    x = torch.ones(1, requires_grad=True)
    node = x.exp().grad_fn.next_functions[0][0]
    assert type(node) is autograd.LEAF_NODE and node.variable is x


def test_flattened_tensors_come_back_as_views():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.ones(()), torch.ones(0, 2)]
    flat = foreach.flatten([*tensors, torch.zeros(2)])
    views = foreach.unflatten(flat, tensors)
    flat *= 2
    torch.testing.assert_close(views, [2 * tensor for tensor in tensors])


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def through_an_early_alias():
    layer, weight = torch.nn.Identity(), torch.ones(1, requires_grad=True)
    layer.forward = Double.apply
    with om.Run(device="cpu") as run:
        x = run.split(torch.ones(3, 1))
        try:
            y = layer(x * weight)
        except om.UnimplementedError as error:
            assert torch.__version__ >= "2.14" and "call `Double.apply(...)` itself" in str(error)
            y = Double.apply(x * weight)
        return torch.autograd.grad(y.sum(), weight)[0].item()


@pytest.mark.quick
def test_an_alias_of_a_custom_function_from_before_the_run_keeps_its_gradient_or_is_refused():
    assert om.launch(through_an_early_alias, 2) == [6, 6]


IMPORT_ALL = """
import importlib, pkgutil, sys, types

def members():
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = {x for module in modules for x in list(vars(module).values()) if issubclass(type(x), type)}
    owners = [*modules, *(kind for kind in classes if not kind.__module__.startswith("onemesh"))]
    return [(owner, name, x) for owner in owners for name, x in list(vars(owner).items())]

import onemesh
for module in pkgutil.walk_packages(onemesh.__path__, "onemesh."):
    if not module.name.endswith(("__main__", "triton_noise")):
        importlib.import_module(module.name)
for owner, name, x in members():
    function = x.fget if type(x) is property else x.__func__ if type(x) in (classmethod, staticmethod) else x
    if type(function) is types.FunctionType and function.__globals__["__name__"].startswith("onemesh"):
        print(owner, name)
"""


def test_importing_onemesh_patches_nothing():
    patched = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True)
    assert (patched.returncode, patched.stdout) == (0, ""), patched.stderr
