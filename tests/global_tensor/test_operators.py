"""Operators on every layout of their first argument, against plain PyTorch, with dims that do not divide."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from global_helpers import B, P, S, all_sbps, assert_value, lay_out, me, one_world
from ranks import THOROUGH, float64, thorough

import onemesh as om
from onemesh._util import pytree
from onemesh.global_tensor.as_shards import Line
from onemesh.tensor.collectives import AllGather


def labels(*shape, classes=3):
    return lambda: torch.randint(classes, shape)


def positive(*shape):
    return lambda: torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1


def _assign(x, y):
    x = x.clone()
    row = x[1]
    x[0] = y
    x[1:4, 1:].mul_(2)
    x.view(-1)[7] = 5
    x.t()[2].add_(1)
    return x, row * 1


def _put(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def _put_by_masks(x, row):
    tokens, inner = x[..., 0] > 0, x[0] > 0
    return (
        _put(x, tokens, row),
        _put(x, tokens, x[tokens] * 2),
        _put(x, x > 0, x[x > 0] * 2),
        _put(x, (slice(None), inner), x[:, 0, :1]),
        _put(x, (slice(None), inner), x[:, inner] * 2),
        _put(x, (tokens, slice(1, 3)), 7),
        _put(x, x > 99, 1),
        x.index_put((tokens,), row, accumulate=True),
    )


def _put_by_indices(x, i):
    every, j = slice(None), i.argsort()
    indices = [j, (every, j), (every, i, j), (i, every, j), (every, i, every, j), (..., j.view(2, 1))]
    return [_put(x, index, values) for index in indices for values in (3, x[index] * 2, x[index][:1] * 2)]


def _reshape_in_place(x):
    return x.clone().unsqueeze_(0).transpose_(0, 2).squeeze_(-1)


def _batch_norm(x, weight, bias, mean, variance, training=True):
    mean, variance = mean.clone(), variance.clone()
    return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance


IMAGE = (5, 4, 5, 4)
# A shape stands for normal numbers that want a gradient. These keep a split of dim 0 without gathering.
BY_ROWS = {
    "arithmetic": (lambda x, y: (2 - x) * y / (y * y + 1) + 3 - x.neg() / 2, (5, 3), (3,)),
    "activations": (
        lambda x: [f(x * 4) for f in (F.relu6, F.hardswish, F.gelu, F.silu, F.elu, F.mish)],
        (5, 3),
    ),
    "in place": (lambda x, y: F.relu6((x * 3).add_(y).mul_(y).add_(1), inplace=True), (5, 3), (5, 3)),
    "masks": (lambda x: (_put(x, x > 0, 0), _put(x, x[..., 0] > 0, 2)), (5, 4, 2)),
    "prelu": (F.prelu, (5, 3, 2), (3,)),
    "casts": (lambda x: (x * 3).long() + (x > 0), (5, 3)),
    "linear": (F.linear, (5, 3, 4), (7, 4), (7,)),
    "matmul": (torch.matmul, (5, 2, 3, 4), (5, 2, 4, 3)),
    "reductions": (
        lambda x: (x.sum(), x.mean(), x.mean(0), x.mean((1, 2)), x.sum(-1, keepdim=True)),
        (5, 3, 2),
    ),
    "extremes": (lambda x: (x.max(), x.min()), (2, 3)),
    "norms": (lambda x: (x.norm(), x.norm(1, 0)), (5, 3)),
    "reshapes": (
        lambda x: (x.view(-1), x.view(3, 10), x.reshape(5, 1, 6).squeeze(), x.flatten(1)),
        (5, 3, 2),
    ),
    "counts": (lambda x: ((x > 0).sum(), (x > 0).sum(0), x.amax(1), x.sum(1).expand(2, 2)), (2, 3)),
    "empty cache": (lambda x: torch.cat([x.new_zeros(0), x], 1), (5, 3)),
    "one row": (lambda x: (x.view(1, 6), x.squeeze(1), x.expand(1, 4, 6)), (1, 1, 6)),
    "reshapes in place": (_reshape_in_place, (5, 3)),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1), IMAGE, (6, 4, 3, 3), (6,)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=4), (2, 4, 5, 4), (4, 1, 3, 3)),
    "transposed": (lambda x, w, b: F.conv_transpose1d(x, w, b, stride=2), (5, 12, 3), (12, 12, 2), (12,)),
    "batch norm": (_batch_norm, (2, 12, 3), (12,), (12,), positive(12), positive(12)),
    "batch norm, frozen": (
        functools.partial(_batch_norm, training=False),
        *((2, 12, 3), (12,), (12,), positive(12), positive(12)),
    ),
    "batch norm, bare": (lambda x: F.batch_norm(x + 1e4, None, None, training=True), (5, 3)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), (2, 3, 4), (4,), (4,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 3), (4,), (4,)),
    "pools": (lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)), IMAGE),
    "upsampling": (
        lambda x: [F.interpolate(x, (7, 6), mode=mode) for mode in ("nearest", "bilinear")],
        IMAGE,
    ),
    "padding": (lambda x: F.pad(x, (1, 2, 2, 1), "reflect"), IMAGE),
    "softmax": (lambda x: (x.softmax(-1), x.log_softmax(1), F.glu(x), x.argmax(1)), (5, 4)),
    "cross entropy": (
        lambda x, y, w: F.cross_entropy(x, y, w, ignore_index=1),
        (5, 3),
        labels(5),
        positive(3),
    ),
    "smoothed": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), (2, 3), labels(2)),
    "per pixel": (lambda x, y: F.cross_entropy(x, y, reduction="none"), IMAGE, labels(5, 5, 4)),
    "regression": (
        lambda x, y: (F.mse_loss(x, y), F.huber_loss(x, y, reduction="sum"), F.l1_loss(x, y)),
        (5, 3),
        (5, 3),
    ),
    "binary": (F.binary_cross_entropy_with_logits, (5, 3), positive(5, 3)),
    "embedding": (lambda i, w: F.embedding(i, w), labels(5, 2, classes=12), (12, 5)),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *[(5, 2, 3, 4)] * 3),
    "columns": (
        lambda x, i: (x[:, i], x.index_select(1, i), x[:, 1:], x.gather(1, i.expand(5, 2))),
        (5, 3),
        labels(2),
    ),
    "spectra": (lambda x: torch.fft.fft(x).abs(), (5, 4)),
    "joins": (
        lambda x, y: (torch.cat([x, y], 1), torch.stack([x, y], 1), x.chunk(2, 1), x[:, 1]),
        (5, 3),
        (5, 3),
    ),
}
OTHERS = {
    "assignments": (_assign, (5, 3), (3,)),
    "indexing by masks": (_put_by_masks, (5, 2, 4), (4,)),
    "assigned indices": (_put_by_indices, (4, 5, 2, 4), labels(2, classes=2)),
    "slices": (lambda x: (x[1:4], x[-1], x[::2, 1:], x.split(2), x.flip(0), x.unbind(0)), (5, 3)),
    "indexing": (lambda x, i: (x[i], x[x > 0], x.index_select(0, i), x[[0, 2]]), (5, 3), labels(4)),
    "statistics": (
        lambda x: (x.var(), x.std(0), x.amax(0), x.max(0).values, x.cumsum(0), x.argmax()),
        (5, 3),
    ),
    "largest": (lambda x: x.norm(torch.inf), (5, 3)),
    "from the end": (
        lambda x: (x.select(-2, 1), x.narrow(-2, 1, 1), x.narrow(-1, 0, 2), x.diff()),
        (5, 2, 2),
    ),
    "gathers": (lambda x, i: (x.gather(1, i), x.scatter_add(1, i, x[:3, :2] * 2)), (7, 3), labels(3, 2)),
    "copies of views": (lambda x: (torch.squeeze_copy(x), torch.view_copy(x, [-1])), (3, 1, 2)),
    "odd sums": (
        lambda x: (x.detach().sum(0, dtype=torch.int64), x.sum([]), (x > 0).byte().any()),
        (5, 3),
    ),
    "truth": (lambda x: ((x > 1).any(), (x > 0).all(0), (x > 0).sum(0)), (5, 3)),
    "seldom used": (
        lambda x: (
            *x.detach().aminmax(dim=1),
            x.rot90(1, (1, 2)),
            x.unfold(2, 2, 1),
            F.logsigmoid(x),
            x.inverse(),
        ),
        (5, 3, 3),
    ),
    "no rule": (lambda x: (torch.linalg.det(x), x.kthvalue(2).values), (5, 5)),
    "split weights": (lambda w, x, b: F.conv2d(x, w, b), (12, 12, 2, 2), (2, 12, 3, 3), (12,)),
    "split table": (lambda w, i: F.embedding(i, w, padding_idx=5), (12, 5), labels(5, 2, classes=12)),
    "split matrix": (lambda w, x, b: F.linear(x, w, b).relu_(), (5, 7), (3, 7), (5,)),
    "groups": (lambda x, w, b: F.conv1d(x, w, b, groups=6), (2, 12, 3), (18, 2, 2), (18,)),
    "transposed groups": (lambda w, x: F.conv_transpose1d(x, w, groups=6), (12, 3, 2), (2, 12, 3)),
    "group norm of channels": (lambda x, w: F.group_norm(x, 6, w), (3, 12, 4), (12,)),
    "shared keys": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, enable_gqa=True),
        *((2, 12, 3, 4), (2, 6, 3, 4)),
    ),
    "instance norm": (F.instance_norm, (3, 4, 5)),
}


def _inputs(makers):
    return [
        make() if callable(make) else torch.randn(make, dtype=torch.float64).requires_grad_()
        for make in makers
    ]


def _forward_and_backward(function, inputs):
    for x in inputs:
        x.grad = None
    results = pytree.tensors(function(*inputs))
    if trained := [result for result in results if result.requires_grad]:
        sum(result.sin().sum() for result in trained).backward()
    return results + [x.grad for x in inputs if x.grad is not None]


def _check(name, ranks):
    function, *makers = {**BY_ROWS, **OTHERS}[name]
    first, *others = wholes = _inputs(makers)
    expected, placement = _forward_and_backward(function, wholes), om.placement("cpu", ranks)
    others = [lay_out(whole, placement, [B] * len(placement.shape)) for whole in others]
    layouts = all_sbps(placement, first.ndim)
    for sbp in layouts if len(placement.shape) == 1 else dict.fromkeys(layouts[3::5] + layouts[3::7]):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", om.global_tensor.GatherWarning)
            try:
                found = _forward_and_backward(function, [lay_out(first, placement, sbp), *others])
                for got, want in zip(found, expected, strict=True):
                    assert_value(got, want, 1e-9)
            except Exception as error:
                raise AssertionError(f"with {sbp}") from error


def _stays_split(name):
    function, *makers = BY_ROWS[name]
    placement, wholes = om.placement("cpu"), _inputs(makers)
    rows = [whole.shape[0] == wholes[0].shape[0] and name != "transposed" for whole in wholes]
    laid = [lay_out(x, placement, S(0) if index == 0 or rows[index] else B) for index, x in enumerate(wholes)]
    gathered, convert, gather = [], om.global_tensor.network.convert, AllGather.run

    def converted(piece, source, target, kind):
        if source.sbp[0].dim is not None and target.sbp == (B,):
            gathered.append(kind)
        return convert(piece, source, target, kind)

    def run(call, x, trains=False):
        if call.placement.owners.size > 3 or Line.operator not in ("max", "min", "linalg_vector_norm"):
            gathered.extend([Line.operator] * (not x.is_meta))  # those three gather a result for each rank
        return gather(call, x, trains)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(om.global_tensor.network, "convert", converted)
        patch.setattr(AllGather, "run", run)
        _forward_and_backward(function, laid)
    assert not gathered, gathered


def _says_so_once():
    om.global_tensor.planning._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (7, 8):
            whole = torch.randn(rows, 3, dtype=torch.float64)
            assert_value(lay_out(whole, om.placement("cpu"), S(0)).unique(), whole.unique())
        om.to_global(lay_out(whole, om.placement("cpu"), S(0)), sbp=S(1))
    assert len(caught) == (me() == 0)
    for warning in caught:
        assert "`_unique2` has no sharding rule" in str(warning.message) and warning.filename == __file__


def _partial_sums_wait():
    placement = om.placement("cpu")
    x, w = (om.ones(4, 4, placement=placement, sbp=S(dim)) for dim in (1, 0))
    with om.global_tensor.traffic() as transfers:
        y = (F.linear(x, w.t(), om.ones(4, placement=placement, sbp=B)) * 2 + x @ w).t().view(4, 2, 2)
    assert (y.sbp, transfers) == ((P,), [])
    assert y.unique().tolist() == [14]


def _by_channels():
    """Groups of channels, and heads with their keys, need nothing of each other."""
    placement = om.placement("cpu")
    x, keys, weight, gain = (
        om.randn(shape, placement=placement, sbp=S(dim), requires_grad=True)
        for shape, dim in [((2, 6, 4, 4), 1), ((2, 3, 4, 4), 1), ((6, 2, 1, 1), 0), ((6,), 0)]
    )
    with om.global_tensor.traffic() as transfers:
        y = F.group_norm(F.conv2d(x, weight, gain, groups=3), 3, gain, gain)
        y = F.scaled_dot_product_attention(y, keys, keys, enable_gqa=True)
        y.backward(torch.ones_like(y))
    assert (y.sbp, transfers) == ((S(1),), [])
    assert x[:, 1:].sbp == (S(2),) and x.topk(2, 1)[0].sbp == (S(2),)


def _split_gradient_of_a_whole_result():
    wholes, placement = _inputs([(2, 6, 4), (2, 6, 4)]), om.placement("cpu")
    laid = [lay_out(x, placement, sbp) for x, sbp in zip(wholes, (B, S(1)), strict=True)]
    for layer in (lambda x: F.layer_norm(x, (4,)), lambda x: F.group_norm(x, 3), lambda x: x.softmax(2)):
        expected, found = (_forward_and_backward(lambda x, y, f=layer: f(x) * y, xs) for xs in (wholes, laid))
        for got, want in zip(found, expected, strict=True):
            assert_value(got, want, 1e-9)


def _elsewhere():
    """On ranks outside the placement, and under `inference_mode`."""
    layer = om.to_global(torch.nn.Linear(2, 2), placement := om.placement("cpu", [1]), B)
    layer(om.ones(3, 2, placement=placement, sbp=B)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1, fused=True).step()
    counts = om.arange(3, placement=placement, sbp=B)
    with float64():
        assert (counts / 2).dtype == torch.float64
    assert (counts / 2).dtype == torch.float32
    x = lay_out(whole := torch.randn(5, 3), om.placement("cpu"), S(0))
    with torch.inference_mode():
        for view in (lambda x: x[:, -1], torch.t, lambda x: x[1:], lambda x: x.view(-1)):
            assert_value(view(x) * 2, view(whole) * 2)


def _gpu_attention():
    """No CPU has these kernels, but their plans are made on meta tensors."""
    aten, placement = torch.ops.aten, om.placement("cpu")
    for sbp in S(0), S(1):
        x, flat = (om.ones(6, 3, 32, 8, placement=placement, sbp=sbp).half() for _ in "ab")
        lse, seed = flat.float().sum(-1), om.ones(2, placement=placement, sbp=B).long()
        for op, args, kept in [
            (aten._scaled_dot_product_flash_attention, [x, x, x, 0.0, False, False], 2),
            (aten._scaled_dot_product_efficient_attention, [x, x, x, None, True, 0.0, False], 2),
            (aten._scaled_dot_product_cudnn_attention, [x, x, x, None, True, 0.0, False, False], 2),
            (
                aten._scaled_dot_product_flash_attention_backward,
                [x, x, x, x, x, lse, None, None, 32, 32, 0.0, False, seed, seed],
                3,
            ),
            (
                aten._scaled_dot_product_efficient_attention_backward,
                [x, x, x, x, None, x, lse, seed, seed, 0.0, [True, True, True, False], False],
                3,
            ),
        ]:
            layouts = [arg._layout for arg in args if torch.is_tensor(arg)]
            plan = om.global_tensor.planning.make_plan(op.default, args, {}, layouts, True)
            found = [layout.sbp for layout in plan.outputs if layout]
            assert plan.inputs == layouts and found == [(sbp,)] * kept + [(B,)] * (len(found) - kept), op


NAMES = [*BY_ROWS, *OTHERS]
NEED_VALUES = {"indexing", "indexing by masks"}
LINE = one_world(
    3,
    {name: functools.partial(_check, name, [0, 1, 2]) for name in NAMES}
    | {f"{name} stays split": functools.partial(_stays_split, name) for name in BY_ROWS}
    | {"once": _says_so_once, "partial": _partial_sums_wait, "attention kernels": _gpu_attention}
    | {"channels": _by_channels, "elsewhere": _elsewhere, "gradient": _split_gradient_of_a_whole_result},
)
ON_A_GRID = NAMES if THOROUGH else NAMES[::4]
GRID = one_world(4, {name: functools.partial(_check, name, [[3, 1], [0, 2]]) for name in ON_A_GRID})
ASIDE = one_world(
    2, {name: functools.partial(_check, name, [1]) for name in NAMES if name not in NEED_VALUES}
)


@pytest.mark.parametrize(("world", "names"), [(LINE, NAMES), (GRID, ON_A_GRID)], ids=["3 ranks", "2 by 2"])
def test_values_and_gradients_match_one_device(world, names):
    for name in names:
        world(name)


@thorough
def test_a_rank_outside_the_placement_follows_along():
    for name in set(NAMES) - NEED_VALUES:
        ASIDE(name)


def test_a_split_batch_is_never_gathered():
    for name in BY_ROWS:
        LINE(f"{name} stays split")


def test_an_operator_without_a_rule_gathers_and_says_so_once():
    LINE("once")


def test_a_partial_sum_passes_through_linear_operators():
    LINE("partial")


def test_a_gpus_attention_kernels_keep_rows_or_heads_split():
    LINE("attention kernels")


def test_groups_of_channels_stay_split_and_a_slice_moves_the_split():
    LINE("channels")


def test_ranks_outside_follow_optimizers_and_dtypes_and_views_work_in_inference_mode():
    LINE("elsewhere")


def test_a_whole_result_takes_a_split_gradient():
    LINE("gradient")
