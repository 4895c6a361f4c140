"""Each mistake raises one PlacementError on every rank, and the job can go on after it."""

import pickle

import pytest
import torch
from global_helpers import B, S, collect, me, one_world
from torch import nn

import onemesh as om

CASES, case = collect()


def raises(*phrases, kind=om.PlacementError):
    def check(action):
        with pytest.raises(kind) as caught:
            action()
        for phrase in phrases:
            assert phrase in str(caught.value)
        assert caught.value.hint and caught.value.where.startswith("tests/global_tensor/test_mistakes.py")

    return check


def everyone():
    return om.placement("cpu")


def test_a_placement_larger_than_the_job_says_how_to_start_it():
    with pytest.raises(om.PlacementError) as caught:
        om.placement("cuda", [0, 1])
    assert str(caught.value) == (
        f'placement("cuda", [0, 1]) needs 2 ranks, but this job has 1 ({caught.value.where})\n'
        "hint: start it with `onemesh run -n 2 tests/global_tensor/test_mistakes.py`"
    )
    raises("needs 2 ranks")(lambda: om.placement("cuda", {0: [0, 1]}))


@pytest.mark.parametrize("ranks", [[], [[0], [0, 1]], [-1], [0.0], "0", 0, [True], {1: [0]}, {0: []}])
def test_ranks_that_are_no_grid(ranks):
    raises()(lambda: om.placement("cpu", ranks))


@pytest.mark.parametrize("kind", ["gpu", "cuda:0", [0, 1], None])
def test_an_unknown_kind_of_device(kind):
    raises('"cpu" or "cuda"')(lambda: om.placement(kind, [0]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_names_the_rehearsal():
    def action():
        om.zeros(2, placement=om.placement("cuda", [0]), sbp=B)

    om.launch(lambda: raises("onemesh rehearse", kind=om.UnavailableError)(action), 2)


@case
def a_local_tensor_without_sbp():
    raises("needs both placement and sbp, but got no sbp")(lambda: om.to_global(torch.ones(2), everyone()))
    raises("got no placement")(lambda: om.to_global(nn.Linear(2, 2), sbp=B))
    raises("om.ones needs both")(lambda: om.ones(2, placement=everyone()))
    raises("a placement or an sbp")(lambda: om.to_global(om.ones(2, placement=everyone(), sbp=B)))


@case
def a_mistake_on_one_rank_alone():
    raises("got no sbp")(lambda: om.to_global(torch.ones(2), everyone(), None if me() == 1 else B))
    raises("but got list")(lambda: om.to_global([1.0] if me() == 2 else torch.ones(1), everyone(), B))


@case
def pieces_that_disagree():
    wide = torch.ones(2, 4 if me() == 2 else 3)
    raises("all dims but 0", "[2, 3] on ranks 0-1; [2, 4] on rank 2")(
        lambda: om.to_global(wide, everyone(), S(0))
    )
    raises("one shape", "are [2, 3] on rank 1; [2, 4]")(
        lambda: om.to_global(wide, om.placement("cpu", [1, 2]), B)
    )
    mixed = torch.ones(2, dtype=torch.float64 if me() else torch.float32)
    raises("torch.float32 on rank 0; torch.float64 on ranks 1-2")(
        lambda: om.to_global(mixed, everyone(), S(0))
    )
    raises("number of dims")(lambda: om.to_global(torch.ones((2, 2) if me() else 0), everyone(), S(0)))
    raises("`weight`", "one shape")(lambda: om.to_global(nn.Linear(2, 2 + me()), everyone(), B))
    raises("same tensors")(lambda: om.to_global(nn.Linear(2, 2, bias=me() == 0), everyone(), B))


@case
def an_sbp_that_cannot_fit():
    raises("split(2) is out of range", "0 to 1")(lambda: om.to_global(torch.ones(2, 2), everyone(), S(2)))
    raises("out of range")(lambda: om.zeros(2, placement=everyone(), sbp=S(-2)))
    raises("scalar")(lambda: om.ones(2, placement=everyone(), sbp=B).sum().to_global(sbp=S(0)))
    raises("1-D placement needs 1 sbp")(lambda: om.to_global(torch.ones(2), everyone(), [B, B]))
    raises("om.sbp.split(0)")(lambda: om.to_global(torch.ones(2), everyone(), om.sbp.split))
    raises("om.placement")(lambda: om.to_global(torch.ones(2), [0, 1], B))
    layer = nn.Linear(2, 2)
    raises("out of range for `bias`")(lambda: om.to_global(layer, everyone(), S(1)))
    assert type(layer.weight) is nn.Parameter


@case
def tensors_without_dense_values():
    raises("`weight` is lazy")(lambda: om.to_global(nn.LazyLinear(2), everyone(), B))
    raises("meta device")(
        lambda: om.to_global(torch.ones(2, device="meta" if me() else "cpu"), everyone(), B)
    )
    raises("dense")(lambda: om.to_global(torch.ones(2).to_sparse(), everyone(), B))
    table = om.to_global(nn.Embedding(4, 2, sparse=True), everyone(), B)
    loss = table(om.arange(3, placement=everyone(), sbp=S(0))).sum()
    raises("sparse=True", kind=om.UnimplementedError)(loss.backward)


@case
def a_repeated_rank():
    raises("repeats rank 1")(lambda: om.placement("cpu", [[0, 1], [1, 2]]))


@case
def ranks_that_pass_different_arguments():
    mine = om.placement("cpu", [0, 1] if me() else [0, 1, 2])
    seen = 'placement("cpu", [0, 1, 2]) on rank 0; placement("cpu", [0, 1]) on ranks 1-2'
    x = om.ones(4, 4, placement=everyone(), sbp=S(0))
    raises("same placement", seen)(lambda: om.to_global(torch.ones(2), mine, B))
    raises("same placement", seen)(lambda: om.to_global(nn.Linear(2, 2), mine, B))
    raises("same placement", seen)(lambda: om.randn(2, placement=mine, sbp=B))
    raises("same placement", seen)(lambda: om.to_global(x, mine))  # for rank 0 alone, nothing would change
    raises("same sbp")(lambda: om.to_global(x, sbp=S(1) if me() else B))
    raises("same shape")(lambda: om.zeros(me() + 1, placement=everyone(), sbp=S(0)))
    raises("same tensors")(lambda: om.to_global(x if me() else torch.ones(2, 4), everyone(), B))


@case
def a_local_tensor_beside_a_global_one():
    x = om.ones(3, 2, placement=everyone(), sbp=S(0))
    raises("`add` got a local tensor of shape [3, 2]", "om.to_global")(lambda: x + torch.ones(3, 2))
    raises("`cat`")(lambda: torch.cat([torch.ones(3, 2), x]))
    raises("`linear`")(lambda: nn.Linear(2, 2)(x))
    raises("`linear`")(lambda: om.to_global(nn.Linear(2, 2), everyone(), B)(torch.ones(3, 2)))
    raises("`lstm`")(lambda: om.to_global(nn.LSTM(2, 2), everyone(), B)(torch.zeros(3, 1, 2)))
    raises("`getitem`")(lambda: x[torch.tensor([0])])
    raises("`mul`", "`requires_grad` is False")(lambda: x * nn.Parameter(torch.tensor(2.0)))
    raises("`.data =`")(lambda: setattr(x, "data", torch.ones(3, 2)))
    assert (x * torch.tensor(2.0)).sum().item() == 12


@case
def tensors_on_two_placements():
    a, b = (om.ones(2, placement=om.placement("cpu", [rank]), sbp=B) for rank in (0, 1))
    raises("`add` needs its tensors on one placement")(lambda: a + b)


@case
def a_value_read_where_it_is_not():
    x = om.ones(2, placement=om.placement("cpu", [0, 1]), sbp=S(0))
    total = x.sum()
    if me() == 2:
        for read in (total.item, x.numpy, x.nonzero, lambda: bool(total)):
            raises("rank 2 is not in")(read)
    else:
        assert total.item() == 2
    raises("run.save")(lambda: pickle.dumps(x))


@case
def an_optimizer_made_too_early():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    om.to_global(model, everyone(), B)(om.ones(3, 2, placement=everyone(), sbp=S(0))).sum().backward()
    raises("`weight` as it was before")(optimizer.step)


@case
def tied_weights_made_global_one_at_a_time():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    local = model[1].weight = model[0].weight
    om.to_global(model[0], everyone(), B)
    raises("`weight` is tied", "Embedding", "holds both")(lambda: om.to_global(model[1], everyone(), B))
    raises("`1.weight` is tied")(lambda: om.to_global(model, everyone(), B))
    model[0].weight = local
    om.to_global(model, everyone(), B)
    assert model[1].weight is model[0].weight


WORLD = one_world(3, CASES)


def test_every_rank_gets_one_error_that_says_what_to_do():
    for name in CASES:
        WORLD(name)
