"""Correct code raises no false alarm, and computes what the CPU does: torch.nn and torch.optim."""

import copy
import inspect

import pytest
import torch
from torch import nn

import onemesh as om
from onemesh._util import pytree

GPU = torch.device("cuda", 1)


def x(*shape):
    return torch.rand(shape) * 0.8 + 0.1


def classes(*shape):
    return torch.randint(3, shape)


def signs(n):
    return torch.tensor([1.0, -1.0] * (n // 2))


def unpooled(dims):
    return getattr(nn, f"MaxPool{dims}d")(2, return_indices=True)(x(2, 4, *[4] * dims))


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


# For each module: its arguments, and a function that makes its inputs.
CASES = {}


def case(names, arguments, inputs):
    CASES.update(dict.fromkeys(names.split(), (arguments, inputs)))


for dims in (1, 2, 3):

    def image(dims=dims):
        return [x(2, 4, *[4] * dims)]

    def each(names, dims=dims):
        return " ".join(f"{name}{dims}d" for name in names.split())

    case(each("Conv ConvTranspose"), (4, 2, 3), image)
    case(each("LazyConv LazyConvTranspose"), (2, 3), image)
    case(each("AvgPool MaxPool AdaptiveAvgPool AdaptiveMaxPool"), (2,), image)
    case(each("BatchNorm InstanceNorm"), (4,), image)
    case(each("LazyBatchNorm LazyInstanceNorm Dropout"), (), image)
    case(each("CircularPad ReflectionPad ReplicationPad ZeroPad"), (1,), image)
    case(each("ConstantPad LPPool"), (2, 2), image)
    case(each("MaxUnpool"), (2,), lambda dims=dims: unpooled(dims))
case(
    "AlphaDropout CELU Dropout ELU FeatureAlphaDropout Flatten GELU GLU Hardshrink Hardsigmoid Hardswish "
    "Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax2d Softplus "
    "Softshrink Softsign Tanh Tanhshrink",
    (),
    lambda: [x(2, 4, 4, 4)],
)
case("LogSoftmax Softmax Softmin", (1,), lambda: [x(2, 4)])
case(
    "ChannelShuffle CrossMapLRN2d LocalResponseNorm PixelShuffle PixelUnshuffle Unfold Upsample LazyLinear "
    "UpsamplingBilinear2d UpsamplingNearest2d",
    (2,),
    lambda: [x(2, 4, 4, 4)],
)
case("LayerNorm RMSNorm SyncBatchNorm", (4,), lambda: [x(2, 4)])
case("Linear RNN GRU LSTM RNNCell GRUCell LSTMCell", (4, 3), lambda: [x(2, 4)])
case("GroupNorm", (2, 4), lambda: [x(2, 4, 3)])
case("Threshold", (0.5, 0.0), lambda: [x(2, 4)])
case("Unflatten", (1, (2, 2)), lambda: [x(2, 4)])
case("Fold", (3, 2), lambda: [x(2, 4, 4)])
case("FractionalMaxPool2d", (2, 2), lambda: [x(2, 2, 4, 4)])
case("FractionalMaxPool3d", (2, 2), lambda: [x(2, 2, 4, 4, 4)])
case("Embedding EmbeddingBag", (3, 4), lambda: [classes(2, 5)])
case("Bilinear", (4, 3, 2), lambda: [x(2, 4), x(2, 3)])
case("MultiheadAttention", (4, 2, 0.1), lambda: [x(3, 2, 4), x(3, 2, 4), x(3, 2, 4), x(2, 3) > 2])
case("Transformer", (4, 2, 1, 1, 8), lambda: [x(3, 2, 4), x(3, 2, 4)])
case("TransformerEncoderLayer", (4, 2, 8), lambda: [x(3, 2, 4)])
case("TransformerDecoderLayer", (4, 2, 8), lambda: [x(3, 2, 4), x(3, 2, 4)])
case("TransformerEncoder", (encoder_layer(), 2), lambda: [x(2, 3, 4), None, x(2, 3) > 2])
case("TransformerDecoder", (nn.TransformerDecoderLayer(4, 2, 8), 1), lambda: [x(3, 2, 4), x(3, 2, 4)])
case("Sequential", (nn.Linear(4, 4), nn.Tanh()), lambda: [x(2, 4)])
case("AdaptiveLogSoftmaxWithLoss", (16, 3, [1]), lambda: [x(6, 16), classes(6)])
case(
    "BCELoss BCEWithLogitsLoss CosineSimilarity HuberLoss KLDivLoss L1Loss MSELoss MultiLabelSoftMarginLoss "
    "PairwiseDistance PoissonNLLLoss SmoothL1Loss SoftMarginLoss",
    (),
    lambda: [x(2, 4), x(2, 4)],
)
case("CrossEntropyLoss NLLLoss MultiMarginLoss", (), lambda: [x(2, 3), classes(2)])
case("NLLLoss2d", (), lambda: [x(2, 3, 2, 2), classes(2, 2, 2)])
case("LinearCrossEntropyLoss", (4, 3), lambda: [x(2, 4), classes(2)])
case("MultiLabelMarginLoss", (), lambda: [x(2, 3), classes(2, 3)])
case(
    "GaussianNLLLoss TripletMarginLoss TripletMarginWithDistanceLoss", (), lambda: [x(2, 4), x(2, 4), x(2, 4)]
)
case("CosineEmbeddingLoss", (), lambda: [x(2, 4), x(2, 4), signs(2)])
case("MarginRankingLoss", (), lambda: [x(2), x(2), signs(2)])
case("HingeEmbeddingLoss", (), lambda: [x(2), signs(2)])
case("CTCLoss", (), lambda: [x(5, 2, 4), classes(2, 2) + 1, (5, 5), (2, 2)])

# These have no forward of their own, or have tests of their own.
NOT_LAYERS = (
    "Container DataParallel Module ModuleDict ModuleList ParameterDict ParameterList RNNBase RNNCellBase"
)
MODULES = [
    name
    for name, kind in inspect.getmembers(nn, inspect.isclass)
    if issubclass(kind, nn.Module) and name not in NOT_LAYERS.split()
]
OPTIMIZERS = [
    name
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
]


@pytest.fixture(scope="module", autouse=True)
def virtual():
    with om.testing.virtual_gpus(2):
        yield


def assert_same_on_both(compute):
    expected, found = pytree.tensors(compute(torch.device("cpu"))), pytree.tensors(compute(GPU))
    assert found
    assert {tensor.device for tensor in found} == {GPU}
    torch.testing.assert_close([tensor.cpu() for tensor in found], expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_module_matches_the_cpu_forward_and_backward(name):
    if name not in CASES:
        pytest.skip(f"nn.{name} is newer than this table")

    def compute(device):
        torch.manual_seed(0)
        arguments, make_inputs = CASES[name]
        module = getattr(nn, name)(*copy.deepcopy(arguments)).to(device)
        inputs = pytree.map_tensors(lambda tensor: tensor.to(device), list(make_inputs()))
        if inputs[0].is_floating_point():
            inputs[0].requires_grad_()
        torch.manual_seed(1)
        outputs = pytree.tensors(module(*inputs))
        sum(output.square().sum() for output in outputs if output.requires_grad).backward()
        with torch.no_grad():
            evaluated = module.eval()(*inputs)
        return (
            outputs,
            evaluated,
            inputs[0].grad,
            [p.grad for p in module.parameters()],
            list(module.buffers()),
        )

    assert_same_on_both(compute)


def optimizer_cases():
    for name in OPTIMIZERS:
        yield pytest.param(name, {}, id=name)
        accepted = inspect.signature(getattr(torch.optim, name)).parameters
        for option, value in (("foreach", False), ("fused", True)):
            if option in accepted:
                yield pytest.param(name, {option: value}, id=f"{name}-{option}={value}")


@pytest.mark.parametrize(("name", "options"), list(optimizer_cases()))
def test_optimizer_matches_the_cpu_and_resumes(name, options):
    if name == "Adagrad" and options.get("fused") and torch.__version__ < "2.13":
        pytest.skip("this torch fuses Adagrad on the CPU only")

    def compute(device):
        torch.manual_seed(0)
        model = nn.Embedding(3, 4, sparse=name == "SparseAdam").to(device)
        rows = classes(6).to(device)

        def closure():
            model.zero_grad()
            loss = model(rows).square().mean()
            loss.backward()
            if name != "SparseAdam":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        optimizers = [getattr(torch.optim, name)(model.parameters(), lr=0.01, **options) for _ in range(2)]
        optimizers[0].step(closure)
        state = optimizers[0].state_dict()
        optimizers[1].load_state_dict(
            state if name == "LBFGS" else pytree.map_tensors(torch.Tensor.cpu, state)
        )
        optimizers[1].step(closure)
        return model.weight

    assert_same_on_both(compute)
