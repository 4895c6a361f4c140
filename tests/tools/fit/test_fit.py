"""Whole scripts under `onemesh fit`."""

import importlib.util
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from fits import RUN, START, WEIGHTS, answered, asked, command, line
from jobs import write
from ranks import THOROUGH, thorough

from onemesh.job.launcher import Script
from onemesh.tools.fit import gpus
from onemesh.tools.fit.answer import Answer, Question, Refusal
from onemesh.tools.fit.attempts import fit
from onemesh.tools.fit.gpus import GIB

MODELS = Path(__file__).with_name("models.py")


def predicted(name):
    return fit(Script(str(MODELS), [name]), Question(1, gpus.named("h100"))).allocated


@pytest.mark.parametrize("name", ["perceptron", "convolutions", "language", "recomputed"])
def test_allocated_is_that_of_a_run_with_real_tensors(name):
    """The CPU's profiler sees each allocation, with no mode of ours in the way."""
    models = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("models", MODELS))
    spec.loader.exec_module(models)
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        models.train(name, "cpu")
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    real = max(itertools.accumulate(event.nbytes() for event in events))
    ratio = predicted(name) / real
    print(f"{name}: {ratio:.4f} of {real} bytes")
    assert ratio == pytest.approx(1, abs=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["perceptron", "convolutions", "language", "recomputed", "autocast"])
def test_allocated_is_that_of_the_real_allocator(name):
    real = subprocess.run([sys.executable, MODELS, name, "--measure"], capture_output=True, check=True).stdout
    assert predicted(name) == pytest.approx(int(real), rel=0.03)


@pytest.mark.quick
def test_the_command_answers_in_words_and_in_json():
    write(Path.cwd(), START + "train(stack().cuda(), rows=65536)")
    job = command("--gpu", "4GiB", "--json", "answer.json", "train.py")
    answer = json.loads(Path("answer.json").read_text())
    assert (job.code, answer["fits"], answer["capacity"]) == (1, False, 4 * GIB)
    assert (answer["command"], answer["ok"], answer["exit_code"]) == ("fit", False, 1)
    (finding,) = answer["findings"]
    assert (finding["kind"], finding["where"]) == ("does-not-fit", line("backward"))
    assert finding["message"] in job.out and finding["hint"] in job.out
    assert sum(answer["parts"].values()) == answer["allocated"] <= answer["reserved"]
    assert (answer["parts"]["weights"], answer["parts"]["optimizer"]) == (WEIGHTS, 2 * WEIGHTS)
    assert answer["peak"] == {
        "where": line("backward"),
        "operator": "MmBackward0",
        "phase": "backward",
        "step": 2,
    }
    assert (answer["largest"][0]["shape"], answer["largest"][0]["count"]) == ([65536, 4096], 2)
    assert answer["flops"] == 2 * 65536 * 4096**2 * (4 + 4 + 3)
    assert all(text in job.out for text in ("does not fit", "|forward", "|backward", "most is activations"))
    assert (
        answer["step_seconds"] is answer["mfu"] is None and "A step" not in job.out and not answer["marginal"]
    )
    job = command("--gpu", f"{(answer['reserved'] + answer['overhead']) // 2**20 + 50}MiB", "train.py")
    assert job.code == 0 and "it fits" in (first := job.out.splitlines()[0]) and "marginal" in first


def test_a_model_larger_than_this_machine_takes_no_memory():
    body = """
import resource
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
model = nn.Sequential(nn.Linear(4096, 2**22, bias=False), nn.Linear(2**22, 4096, bias=False))
model.load_state_dict({name: value.half() for name, value in model.state_dict().items()})
def loss(y):
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000  # KiB
    return y.sum()
train(model.cuda(), loss)
"""
    answer = answered(body)
    assert (answer.fits, answer.parts["weights"]) == (False, 128 * GIB)


def test_ddp_holds_its_buckets_and_fsdp_a_share():
    start = 'dist.init_process_group("nccl")\n'
    ddp = answered(start + "train(nn.parallel.DistributedDataParallel(stack().cuda()), fused=True)", 16)
    assert ddp.parts["gradients"] == 2 * WEIGHTS
    assert ddp.sent == pytest.approx(2 * WEIGHTS * 15 / 16, rel=1e-4)
    body = """
from torch.distributed.fsdp import fully_shard
model = stack()
for unit in (*model, model):
    fully_shard(unit)
train(model)
"""
    fsdp = answered(start + body, 16)
    assert fsdp.parts["optimizer"] == 2 * WEIGHTS / 16
    assert fsdp.sent == 3 * WEIGHTS * 15 / 16  # two gathers and a reduction
    assert fsdp.parts["weights"] < WEIGHTS
    assert fsdp.timing.waiting_seconds > fsdp.timing.compute_seconds  # for 8 rows, it all waits for weights


def test_spawned_ranks_are_followed_and_counted():
    body = """
def main(rank):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=4)
    train(nn.parallel.DistributedDataParallel(stack().cuda()))
torch.multiprocessing.spawn(main, nprocs=4)
"""
    assert answered(body, 4).sent > WEIGHTS
    assert asked(body, 2).hint == "pass -n 4"


def test_the_kernels_are_cudas():
    body = """
def kept(function, *inputs):
    before = torch.cuda.memory_allocated()
    result = function(*inputs)
    return round((torch.cuda.memory_allocated() - before) / result.nbytes, 1)
x = torch.ones(4, 8, 4096, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
mask, labels = torch.ones(4096, 4096, dtype=torch.bool, device="cuda"), x.new_zeros(4, 4096, 64).long()
assert kept(F.dropout, x) == 1.5
assert kept(F.rms_norm, x, [64], x[0, 0, 0]) == 1
assert kept(lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)) == 1
assert kept(F.scaled_dot_product_attention, x, x, x, mask) == 3
assert kept(F.scaled_dot_product_attention, *[x.double()] * 3) > 64
with torch.autocast("cuda", torch.bfloat16):
    assert kept(lambda: F.cross_entropy(x, labels, reduction="none")) == 1 + 8 * 1.5
train(stack().cuda())
"""
    answered(body)


def test_expandable_segments_are_heeded_and_recommended():
    body = """
def take(mebibytes):
    return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device="cuda")
take(3000)
kept = take(4)  # in the segment of the first, which so cannot be given back
take(3100)
train(stack().cuda())
"""
    usual = answered(body, gpu="5GiB")
    assert (usual.fits, usual.fits_if_expandable) == (False, True)
    assert answered('os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"' + body, gpu="5GiB").fits


def test_data_steers_the_script_and_stand_ins_are_named():
    body = """
lengths = torch.tensor([3, 5, 100])
def loss(y):
    mask = (torch.arange(128) < lengths.max()).cuda()
    assert y[mask].shape == y.masked_select(mask[:, None]).view(-1, 4096).shape == (100, 4096)
    assert y.isfinite().all() and not y.isnan().sum().item() and "..." in repr(y)
    print(y.mean().item(), y.detach().cpu().numpy().mean(), F.one_hot(y.argmax(1), 9).shape)
    print(["cat", "dog"][y[0, :2].argmax()], (y.argmax(1) == 0).sum().item())
    if y.mean() > 100:
        raise ValueError
    return y.sum()
train(stack().cuda(), loss, 128)
"""
    assumed = "\n".join(answered(body).assumptions)
    assert f"The branch at {line('> 100')} is taken as for False" in assumed
    assert f"values read at {line('numpy')}, {line('dog')}." in assumed
    assert line("isnan") not in assumed


REFUSED = {
    "a mask": (
        "train(stack().cuda(), lambda y: y[y > 0].sum())  # here",
        "indexing with a mask depends on values",
    ),
    "unique": (
        "train(stack().cuda(), lambda y: y.argmax(1).unique())  # here",
        "of unique depends on values",
    ),
    "a length": (
        "train(stack().cuda(), lambda y: y[: int((y[:, 0] > 0).sum())].exp().sum())  # here",
        "depends on a value that the script reads",
    ),
    "a share": (
        "train(stack().cuda(), lambda y: y[: int(y.std().item() * 3)].exp().sum())  # here",
        "depends on a value that the script reads",
    ),
    "a length that was caught": (
        "try:\n    train(stack().cuda(), lambda y: y.nonzero())  # here\nexcept BaseException:\n    pass",
        "of nonzero depends on values",
    ),
    "a CPU operand": ("train(stack().cuda(), lambda y: y + torch.ones(4096))  # here", "on the same device"),
    "a CPU tensor in NCCL": (
        'dist.init_process_group("nccl", rank=0, world_size=1)\ndist.all_reduce(torch.ones(2))  # here',
        "No backend type associated with device type cpu",
    ),
    "a package for CUDA": ("import flash_attn  # here", "needs a real GPU cannot run in a fit"),
    "no step": ("stack().cuda()(torch.ones(4096).cuda())", "ended without an optimizer's step"),
    "no optimizer": (
        "x = torch.ones(1, requires_grad=True)\nwhile True:\n    x.cuda().sum().backward()  # here",
        "made no optimizer",
    ),
    "no GPU": (
        "opt = torch.optim.SGD(stack().parameters())\nwhile True:\n    opt.step()",
        "put no tensor on a GPU",
    ),
    "no end": ("time.sleep(100)", "made 0 of 2 steps in 1 s"),
    "an exit": ("sys.exit(3)", "exited with 3"),
}


@pytest.mark.parametrize("name", [name for name in REFUSED if THOROUGH or name not in ("unique", "a share")])
def test_what_cannot_be_known_gets_a_message_and_no_figure(name):
    body, text = REFUSED[name]
    refusal = asked(body, timeout=1 if name == "no end" else 100)
    assert isinstance(refusal, Refusal) and text in refusal.message
    assert "# here" not in body or line("# here") in str(refusal)


def test_the_command_refuses_with_status_2():
    write(Path.cwd(), "")
    job = command("--gpu", "h1000", "train.py")
    assert (job.code, job.out) == (2, "") and "did you mean h100?" in job.err
    job = command("--json", "answer.json", "train.py")
    assert (job.code, job.out, len(job.err.splitlines())) == (2, "", 2)
    refusal = json.loads(Path("answer.json").read_text())
    told = {key: refusal[key] for key in ("message", "where", "hint")}
    assert (refusal["fits"], refusal["exit_code"]) == (None, 2)
    assert refusal["findings"] == [{"kind": "no-answer", **told}] and told["message"] in job.err


def test_a_step_is_over_when_every_optimizer_has_stepped():
    body = """
critic, maker = stack().cuda(), stack().cuda()
scaler, optimizers = torch.amp.GradScaler(), [torch.optim.Adam(m.parameters()) for m in (critic, maker)]
while True:
    for number in (0, 0, 0, 1):
        scaler.scale((critic, maker)[number](torch.ones(4096).cuda()).sum()).backward()
        scaler.step(optimizers[number])
        scaler.update()
"""
    answer = answered(body)
    assert (answer.steps, answer.flops) == (2, 4 * 2 * 4096**2 * 11)
    assert answer.parts["optimizer"] >= 4 * WEIGHTS


def test_what_is_saved_can_be_loaded_and_no_file_of_the_user_changes(tmp_path):
    (tmp_path / "out/old").mkdir(parents=True)
    for name in ("out/old/model.pt", "out/last.pt", "log.txt"):
        torch.save({"w": torch.ones(2)}, name)
    body = """
import pathlib, shutil, safetensors.torch, torch.distributed.checkpoint as dcp
pathlib.Path("download.txt").write_text("gone")
os.mkdir("runs")
logs = open("log.txt", "a", 1), open("runs/new.txt", "w", 1)
assert torch.load("out/last.pt")["w"].tolist() == [1, 1]
model = stack().cuda()
torch.save(model.state_dict(), "first.pt")
def loss(y):
    for log in logs:
        print(y.sum().item(), file=log)
    os.makedirs("out/draft", exist_ok=True)
    with open("out/draft/last.pt", "wb") as file:
        torch.save({"model": model.state_dict(), "step": 7}, file)
    safetensors.torch.save_file({**model.state_dict(), "ids": torch.arange(3)}, "out/draft/model.safetensors")
    found = safetensors.torch.load_file("out/draft/model.safetensors")
    assert found["0.weight"].shape == (4096, 4096) and found["ids"].tolist() == [0, 1, 2]
    assert os.stat("out/draft/model.safetensors").st_blocks < 100
    dcp.save(model.state_dict(), checkpoint_id="out/dcp")
    os.replace("out/draft/last.pt", "out/last.pt")
    assert os.listdir("out/draft") == ["model.safetensors"] and torch.load("out/last.pt")["step"] == 7
    shutil.rmtree("out/draft"), shutil.rmtree("out/old", True), pathlib.Path("log.txt").unlink(True)
    return y.sum()
train(model, loss)
"""

    def files():
        return {
            path: path.is_file() and path.read_bytes()
            for path in tmp_path.rglob("*")
            if path.name != "train.py"
        }

    before = files()
    answered(body)
    assert files() == before


def test_a_folder_that_is_also_a_cache_keeps_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for name in ("last.pt", "notes.txt", "old.txt", "code.tar"):
        Path(name).write_text(name)
    body = """
import pathlib, tarfile
torch.save(1, "last.pt")
pathlib.Path("notes.txt").write_text("new"), pathlib.Path("old.txt").unlink()
tarfile.open("code.tar", "w").close()
train(stack().cuda())
"""
    answered(body)
    for name in ("last.pt", "notes.txt", "old.txt", "code.tar"):
        assert Path(name).read_text() == name


def test_no_file_without_values_is_left_for_a_real_run(tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir()
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    for name in ("last.pt", "model.safetensors", "lock"):
        (cache / name).write_text(name)
    body = """
import safetensors.torch
for name in ("rows.pt", "cache/rows.pt"):
    with open(name, "wb") as file:
        torch.save([1, 2], file)
    assert torch.load(name) == [1, 2]
model = stack().cuda()
def loss(y):
    torch.save({"step": 7}, "cache/last.pt")
    assert torch.load("cache/last.pt") == {"step": 7}
    safetensors.torch.save_file(model.state_dict(), "cache/model.safetensors")
    os.replace("cache/lock", "cache/draft"), os.remove("cache/draft"), open("cache/lock", "w").close()
    return y.sum()
train(model, loss)
"""
    answered(body)
    found = {path.name: path.read_text() for path in cache.iterdir()}
    assert found == {"last.pt": "last.pt", "model.safetensors": "model.safetensors", "lock": "lock"}
    assert not Path("rows.pt").exists()


def test_a_run_is_fitted_on_any_mesh_whatever_the_garbage_collector_does(tmp_path):
    whole = 2 * 2 * 2 * 4096 * 16384 * 4  # the optimizer's state
    for mesh, parts in [(None, 8), ("replicate=2,tensor=2", 4)]:
        answer = answered(RUN, 8, mesh=mesh)
        assert round((answer.overhead - GIB) / gpus.NCCL) >= 3 if mesh else answer.overhead == GIB + gpus.NCCL
        assert "growing" not in " ".join(answer.assumptions)
        assert answer.parts["optimizer"] == whole / parts
        assert answer.flops == 2 * 16 * 4096 * 4096 * 16384 * 11 / 8
    assert not (tmp_path / "out").exists()
    assert answered("import gc; gc.disable()" + RUN, 8, mesh=mesh).allocated == answer.allocated


def held(answer):
    return max(moment["parts"]["activations"] + moment["parts"]["other"] for moment in answer.timeline)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "images",
        *(pytest.param(name, marks=thorough) for name in ("experts", "experts_in_parts", "generator")),
    ],
)
def test_a_rank_holds_as_much_on_256_gpus_as_on_8(name):
    assert pytest.importorskip("transformers").MixtralForCausalLM  # each fit is forked from this process
    script = Script(str(MODELS.with_name("scaled.py")), [name])
    few, many = (fit(script, Question(ranks, gpus.named("h100"))) for ranks in (8, 256))
    assert isinstance(few, Answer) and isinstance(many, Answer), f"{few}\n{many}"
    assert held(many) == pytest.approx(held(few), rel=0.05) and held(few) > 2**21
    assert many.flops == few.flops


def test_attention_dropout_keeps_no_scores_unless_it_is_compiled():
    body = """
run = om.Run(precision="bf16")
model = run.model(nn.Linear(64, 64))
opt = torch.optim.SGD(model.parameters())
def kept(attend):
    before = torch.cuda.memory_allocated()
    result = attend(*[model(x)] * 3)
    return result, torch.cuda.memory_allocated() - before
for x in run.loader(torch.ones(4, 1, 4096, 64), 2):
    result, eager = kept(lambda *given: F.scaled_dot_product_attention(*given, dropout_p=0.1))
    attend = lambda *given: F.scaled_dot_product_attention(*given, dropout_p=0.1)
    compiled = kept(torch.compile(attend, backend="eager"))[1]
    assert eager < 4096**2 < compiled
    result.mean().backward()
    opt.step()
"""
    answered(body, 2)


def test_the_other_ranks_rows_are_like_this_ones():
    body = """
run = om.Run()
model = run.model(stack(depth=1))
opt = torch.optim.SGD(model.parameters())
masks = (torch.arange(8) < torch.tensor([[3], [5]])).repeat(128, 1)
for mask in run.loader(masks, 128):
    x = model(mask[..., None] * torch.ones(4096, device="cuda"))
    assert len(x[mask]) == mask.sum() == 64 * 8 and mask.sum(1).max() == 5
    assert mask[1].sum() == 5 and mask.sum(1)[-1] in (3, 5)
    for part in run.microbatches(mask, 2):
        assert len(part.nonzero()) == 32 * 8
    model(x[x[:, 0, 0].argsort()]).mean().backward()  # sorted
    torch.kthvalue(x, 2, 0)
    opt.step()
"""
    answer = answered(body, 32)
    assert answer.flops == 2 * 4 * 8 * 4096**2 * 5
    assert f"The indices at {line('# sorted')} leave each rank its share" in " ".join(answer.assumptions)
    assert answer.gathers[0] == {"where": line("kthvalue"), "count": 1, "bytes": 128 * 8 * 4096 * 4}


def test_memory_that_grows_with_each_step_is_told():
    keeps = "kept = []\ntrain(stack().cuda(), lambda y: kept.append(y.detach()) or y.sum(), rows=1 << 16)"
    assert "step 2 ends with 1.0 GiB more than step 1" in " ".join(answered(keeps).assumptions)


def test_batch_norm_packed_sequences_and_metrics_need_no_values():
    pytest.importorskip("torchmetrics")
    body = """
import torchmetrics
run = om.Run()
model = run.model(nn.ModuleList([nn.BatchNorm1d(5), nn.GRU(4, 3, batch_first=True)]))
opt, metric = torch.optim.SGD(model.parameters()), torchmetrics.Accuracy("multiclass", num_classes=3).cuda()
for x in run.loader(torch.ones(16, 5, 4), 8):
    y = model[1](nn.utils.rnn.pack_padded_sequence(model[0](x), [5, 5, 4, 4, 2, 2, 1, 1], True))[0].data
    assert y.shape == (24, 3)
    metric.update(y, y.argmax(1))
    y.mean().backward()
    opt.step()
"""
    assert answered(body, 2).steps == 2
    body = """
dist.init_process_group("nccl")
def loss(y):
    labels = torch.ones(2, 3, dtype=torch.int64, device="cuda")
    return F.ctc_loss(y.view(4, 2, -1).log_softmax(2), labels, torch.tensor([4, 4]), torch.tensor([3, 2]))
train(nn.SyncBatchNorm(4096).cuda(), loss)
"""
    assert answered(body, 2).sent


def test_a_run_compares_weights_with_its_model_and_reads_none():
    safetensors.torch.save_file({"weight": torch.ones(4, 4)}, "base.safetensors")
    body = """
run = om.Run()
with torch.device("meta"):
    model = nn.Linear(4, WIDTH, bias=False)
run.load_weights(run.model(model, shard=True), "base.safetensors")
opt = torch.optim.SGD(model.parameters())
for x in run.loader(torch.ones(8, 4), 4):
    model(x).sum().backward()
    opt.step()
"""
    assert answered("WIDTH = 4" + body, 2).fits
    assert "does not fit the model" in asked("WIDTH = 6" + body, 2).message


def test_trainer_is_fitted_from_files_up_to_its_evaluation_and_keeps_its_checkpoints(tmp_path):
    hf = pytest.importorskip("transformers")
    assert hf.Trainer  # each fit is forked from this process
    config = hf.GPT2Config(vocab_size=512, n_embd=256, n_layer=1, n_head=4, bos_token_id=0, eos_token_id=0)
    model = hf.GPT2LMHeadModel(config)
    model.save_pretrained("base")
    (tmp_path / "out/checkpoint-0").mkdir(parents=True)
    body = """
import transformers as hf
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (256, 64))]
options = dict(save_steps=900, save_total_limit=1, eval_strategy="steps", eval_steps=900, bf16=True)
options |= dict(max_steps=1000, eval_accumulation_steps=OFFLOADS)
arguments = hf.TrainingArguments("out", gradient_accumulation_steps=2, dataloader_num_workers=1, **options)
model = hf.AutoModelForCausalLM.from_pretrained("base")
hf.Trainer(model, arguments, None, rows, rows * 4096, compute_metrics=lambda _: {}).train()
assert sorted(os.listdir("out"))[-1] == "checkpoint-2"
"""
    answer = answered("OFFLOADS = None" + body, 4)
    logits = 256 * 4096 * 64 * 512 * 4
    assert not answer.fits and answer.allocated == pytest.approx(2 * logits, rel=0.01)
    assert "way to the script's end" in " ".join(answer.assumptions)
    answer = answered("OFFLOADS = 1" + body, 4)
    assert answer.fits
    weights = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert answer.parts["optimizer"] == pytest.approx(2 * weights, rel=0.01)
    assert answer.sent == pytest.approx(2 * weights * 3 / 4, rel=0.1)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-0"]
