"""Faults to plant in the correct scripts of tools/check/scripts, with their cures."""

import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from jobs import Job

from onemesh.job.launcher import forking
from onemesh.tools.check.findings import diagnosis
from onemesh.tools.check.trace import Kind

SCRIPTS = Path(__file__).parent / "tools" / "check" / "scripts"

# Each check is forked from this process, and so imports none of these itself.
forking.load(["onemesh.tools.check.pipeline", "onemesh.tools.virtual_gpu.switch"])
forking.load(f"onemesh.tools.check.adapters.{kind.value}" for kind in Kind)
CURES = {
    cause: {"": str(cure), **getattr(cure, "variants", {})}
    for diagnose in diagnosis.of(Kind.DISTRIBUTED)
    for cause, cure in getattr(sys.modules[diagnose.__module__], "CURES", {}).items()
}


class Plant(NamedTuple):
    """`changes` earn a finding of this kind, at a line with this text, with the cure for this cause.

    `mend` then applies the cure. Without it, the correct script does.
    """

    kind: str
    line: str
    cause: str
    changes: dict
    mend: dict | None = None


def after(text, more, indent=0):
    return {text: f"{text}\n{' ' * indent}{more}"}


def before(text, more, indent=0):
    return {text: f"{more}\n{' ' * indent}{text}"}


_SUM = 'y, reduction="sum")'
_STEP, _LOSS, _WRAP, _LOOP = "optimizer.step()", "loss.backward()", "model = Distributed", "start, best"
_OWN_GATHER = """parts = [torch.empty_like(z) for _ in range(world)]
    dist.all_gather(parts, z.contiguous())
    parts[rank] = z"""
_STREAM = """class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from train
loader = DataLoader(Stream(), 4)"""
_PADS = """def pad(rows):
    return nn.utils.rnn.pad_sequence([x.expand(1 + int(9 * x.norm()), 4) for x in rows], True)
loader = DataLoader(train, 4, sampler=sampler, collate_fn=pad)"""
_CENTRE = """class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        if torch.is_grad_enabled():
            mean = x.detach().mean(0)
            self.centre.lerp_(mean, 0.1)
        return x
"""
_AVERAGED = """averaged = torch.optim.swa_utils.AveragedModel(nn.Sequential(net, nn.BatchNorm1d(1)).cuda())
torch.optim.swa_utils.update_bn(loader, averaged, "cuda")"""
_RESUMES = after(
    "math.inf, 0",
    """if os.path.exists("last.pt"):
    weights, done = torch.load("last.pt", map_location="cpu")
    net.load_state_dict(weights)""",
)
_RESUMES |= after(
    _STEP, 'if rank == 0 and i == 1: torch.save((net.state_dict(), (epoch, i + 1)), "last.pt")', 8
)
_NO_LOADER = "enumerate(train[torch.randint(32, (8 // world,))] for _ in range(4))"
_LOADER = "loader = DataLoader(train, 4, sampler=sampler)"
_FLAG = """dist.all_reduce(spike := (loss > 50).float(), dist.ReduceOp.MAX)
        if not spike:"""
_UNFROZEN = before(_WRAP, "net[0].requires_grad_(False)")
_UNFROZEN |= before("optimizer.zero_grad()", "if (epoch, i) == (0, 1): net[0].requires_grad_()", 8)
_SCALE = """scale = torch.nn.Linear(3, 3).to({})
optimizer = torch.optim.AdamW([*{}.parameters(), *scale.parameters()]"""
_EXTRA = "{}.extra = torch.nn.Parameter(torch.ones(1))"
_SCHEDULE = "plan = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 20)"
_OWN_TRAINER = """class Own(Trainer):
    def {}
        {}
trainer = Own("""
_TOKENS = "torch.nn.functional.cross_entropy(out.logits.transpose(1, 2), labels, reduction='{}')"
_FUNCTION = "def own(out, labels, num_items_in_batch):\n    return {}\n"
_RESEED = """class Reseed(__import__("transformers").TrainerCallback):
    def on_train_begin(self, args, *_, **__):
        __import__("transformers").set_seed(args.seed + args.process_index)
trainer.add_callback(Reseed())"""


def _computes(*lines):
    body = "\n        ".join(lines)
    return {
        "trainer = Trainer(": _OWN_TRAINER.format(
            "compute_loss(self, model, batch, return_outputs=False, **rest):", body
        )
    }


def _own_loss(loss):
    return _computes(
        "labels = batch.pop('labels')",
        "out = model(**batch)",
        f"loss = {loss}",
        "return (loss, out) if return_outputs else loss",
    )


_WITH_FUNCTION = {"texts[64:])": "texts[64:], compute_loss_func=own)"}

# By script and fault.
# fmt: off
PLANTS = {
    "small": {
        "plateau": Plant("own-decision", "plateau.step", "own figure",
            {"plateau.step(error)": "plateau.step(float(own))"}),
        "early stop": Plant("own-decision", "< best", "own figure",
            {"if error < best": "if own.item() < best", "waited = error": "waited = own.item()"}),
        "skip": Plant("own-decision", "< 50", "own branch",
            before(_STEP, "if loss.item() < 50:", 12),
            {"if loss.item() < 50:": _FLAG}),
        "skip, as it happens": Plant("own-decision", "x[0, 0]", "own branch",
            before(_STEP, "if x[0, 0] > 0:", 12)),
        "guard": Plant("own-decision", "isfinite", "own branch",
            before(_LOSS, "if not torch.isfinite(loss): continue", 8),
            {"if not torch.isfinite(loss):":
             "dist.all_reduce(both := loss.detach().clone())\n        if not torch.isfinite(both):"}),
        "branch": Plant("own-decision", "> 50", "own branch",
            before(_LOSS, "loss = loss / 2 if loss > 50 else loss", 8)),
        "root": Plant("averaged-figure", "all_reduce", "no mean",
            {"own.clone()": "own.sqrt()", "math.sqrt(total.item() / world)": "total.item() / world"}),
        "uncombined": Plant("own-figure", "print", "uncombined",
            {"dist.all_reduce(total := own.clone())": "total = own * world", "plateau.step(error)": "pass",
             "error < best - 1e-4": "True"}),
        "resume": Plant("resume", "torch.load", "resume",
            _RESUMES,
            after("load_state_dict(weights)", "start = done", 4)),
        "resumed draws": Plant("resume", "torch.load", "resumed draws",
            _RESUMES | {"enumerate(loader)": _NO_LOADER, _LOADER: "", "valid_loader = ": "# ",
             "in valid_loader": "in [valid]"},
            after("load_state_dict(weights)", "torch.manual_seed(SEED + rank + world * done[1])", 4)),
        "unfrozen": Plant("drift", _WRAP, "unfrozen",
            _UNFROZEN,
            {"requires_grad_()": "requires_grad_(); model = DistributedDataParallel(net)"}),
        "unfrozen, frozen later": Plant("drift", _WRAP, "unfrozen",
            _UNFROZEN,
            {"net[0].requires_grad_(False)": "", "Parallel(net)":
             "Parallel(net, find_unused_parameters=True); net[0].requires_grad_(False)"}),
        "batch norm": Plant("batch-norm", "loss = ", "batch norm",
            {"nn.Tanh()": "nn.BatchNorm1d(4)", "with torch.no_grad():":
             "net.eval()\n    with torch.no_grad():"},
            before(_WRAP, "net = nn.SyncBatchNorm.convert_sync_batchnorm(net)")),
        "statistics": Plant("batch-norm", "update_bn", "statistics",
            before(_LOOP, _AVERAGED),
            {"update_bn(loader": "update_bn(DataLoader(train, 4)"}),
        "statistics, synced": Plant("batch-norm", "update_bn", "statistics",
            before(_LOOP, _AVERAGED),
            {"nn.BatchNorm1d(1)": "nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(1))"}),
        "own buffer": Plant("own-buffer", "super()", "own buffer",
            before("net = nn", _CENTRE) | {"nn.Tanh()": "Centre()"},
            {"mean = x.detach().mean(0)": "dist.all_reduce(mean := x.detach().mean(0) / world)"}),
        "schedule": Plant("scheduler", "plan.step", "schedule",
            before(_LOOP, _SCHEDULE) | after(_STEP, "for _ in range(world): plan.step()", 8),
            {"for _ in range(world): ": ""}),
        "augmentation": Plant("same-augmentation", "loader = ", "same augmentation",
            {"SEED + rank": "SEED", "sampler=sampler":
             "sampler=sampler, collate_fn=lambda x: torch.stack(x) + torch.randn(len(x), 4)"},
            {"torch.manual_seed(SEED)\nstart": "torch.manual_seed(SEED + rank)\nstart"}),
        "generator": Plant("same-noise", "loss = ", "same generator",
            before(_LOOP, "noise = torch.Generator().manual_seed(7)") | {"model(x.cuda())":
             "model((x + torch.randn(x.shape, generator=noise)).cuda())"},
            {"(7)": "(7 + rank)"}),
        "sampler's rank": Plant("same-rows", "world, 0", "sampler's rank",
            {"Sampler(train)": "Sampler(train, world, 0)"}),
        "own split": Plant("same-rows", "loader = ", "own split",
            before("sampler = Dist",
             "torch.manual_seed(rank)\ntrain = torch.utils.data.random_split(train, [24, 8])[0]"),
            {"[24, 8]": "[24, 8], torch.Generator().manual_seed(0)"}),
        "own sampler": Plant("same-rows", "randperm", "own sampler",
            {"sampler=sampler":
             "sampler=torch.randperm(32, generator=torch.Generator().manual_seed(rank + 0)).tolist("
             ")[rank::world]"},
            {"rank + 0": "0"}),
        "stream": Plant("same-rows", "Stream()", "stream",
            {_LOADER: _STREAM},
            {"from train": "from train[rank::world]"}),
        "no loader": Plant("same-rows", "loss = ", "no loader",
            {"enumerate(loader)": "enumerate(train.split(8))"},
            {"model(x.cuda())": "model(x[rank::world].cuda())"}),
        "new sampler": Plant("same-order", "enumerate", "new sampler",
            {"sampler.set_epoch(epoch)": "loader = DataLoader(train, 4, sampler=DistributedSampler(train))"},
            before("for i, x", "loader.sampler.set_epoch(epoch)", 4)),
        "padded rows": Plant("padded-rows", "sampler = ", "padded rows",
            {"randn(32": "randn(31"},
            {"Sampler(train)": "Sampler(train, drop_last=True)"}),
        "uneven": Plant("uneven-batches", "loader = ", "uneven",
            {"sampler=sampler": "sampler=range(rank, 201, world)", "randn(32": "randn(201"},
            {"rank, 201": "rank, 200"}),
        "unused": Plant("drift", _WRAP, "unused",
            before(_WRAP, _EXTRA.format("net") + "\nnet.cuda()"),
            {"Parallel(net)": "Parallel(net, find_unused_parameters=True)"}),
        "own gradient": Plant("drift", _STEP, "own gradient", after(_LOSS, "net[0].bias.grad.add_(rank)", 8)),
        "own weight": Plant("drift", "net = ", "own weight", before(_LOOP, "net[0].weight.data.add_(rank)")),
        "own rate": Plant("drift", _STEP, "own rate",
            after(_LOSS, "optimizer.param_groups[0]['lr'] = loss.item()", 8),
            {"optimizer.param_groups":
             "dist.all_reduce(loss := loss.detach() / world); optimizer.param_groups"}),
        "summed gradients": Plant("scaled-gradient", _STEP, "summed gradients",
            after(_LOSS, "[dist.all_reduce(p.grad) for p in net.parameters()]", 8),
            {"(p.grad)": "(p.grad.div_(world))"}),
        "hook": Plant("gradient", _LOSS, "backward",
            before(_LOOP, "net[0].bias.register_hook(lambda grad: grad * world)")),
        "clipping": Plant("clipping", "clip_grad", "clipping",
            {"model(x.cuda())": "net(x.cuda())"} | before(_STEP,
             "nn.utils.clip_grad_norm_(net.parameters(), 0.01)\n        [dist.all_reduce(p.grad.div_("
             "world)) for p in net.parameters()]", 8),
            {"nn.utils.clip_grad_norm_(net.parameters(), 0.01)": "pass", **before(_STEP,
             "nn.utils.clip_grad_norm_(net.parameters(), 0.01)", 8)}),
        "padding": Plant("padding", "loss = ", "padding",
            {_LOADER: _PADS},
            {"model(x.cuda()).square().mean()":
             "(model(x.cuda()).square() * (real := x.cuda().ne(0).any(2, True)) / real.sum(1, "
             "True)).sum(1).mean()"}),
    },
    "ddp": {
        "no sampler": Plant("same-rows", "shuffle=True", "no sampler",
            {"4, sampler=sampler)": "4, shuffle=True)"}),
        "seed by rank": Plant("same-rows", "seed=rank", "sampler's seed",
            {"train, seed=SEED": "train, seed=rank"}),
        "no set_epoch": Plant("same-order", "enumerate(loader)", "no set_epoch",
            {"sampler.set_epoch(epoch)": "pass"}),
        "one epoch": Plant("same-order", "set_epoch(0)", "one epoch", {"set_epoch(epoch)": "set_epoch(0)"}),
        "padded": Plant("counted-twice", "valid_loader =", "padded sum",
            {"range(rank, len(valid), world)": "DistributedSampler(valid, shuffle=False)"}),
        "past": Plant("drift", "logits = model", "past the wrapper", {"= model(x)": "= model.module(x)"}),
        "outside": Plant("drift", "scale = ", "outside the wrapper",
            {"optimizer = torch.optim.AdamW(model.parameters()": _SCALE.format("rank", "model"),
             "= model(x)": "= scale(model(x))"},
            {"3).to(rank)": "3).to(rank); scale = DistributedDataParallel(scale)"}),
        "never synced": Plant("drift", "logits = model", "never synced",
            {"if i % 2 == 0 else": "if True else"}),
        "noise": Plant("same-noise", "randn_like", "same noise", {"SEED + rank": "SEED"}),
        "token mean": Plant("token-mean", "loss = F", "token mean", {f"{_SUM} * world / count": "y)"}),
        "sum": Plant("summed-loss", "loss = F", "sum", {" * world / count": ""}, {_SUM: f"{_SUM} * world"}),
        "scaled": Plant("scaled-loss", ".backward()", "scaled", {"contrast) / 2": "contrast) / 2 / world"}),
        "gather": Plant("gather", "dist.all_gather", "gather",
            {"parts = dist_fn.all_gather(z)": _OWN_GATHER}),
        "no gather": Plant("compares-rows", "contrast = ", "compares rows",
            {"return torch.cat(parts)": "return z"}),
        "accumulation": Plant("accumulation", "loss = F", "accumulation",
            {"i % 2 == 0": "(i + 1) % (4 // world)", "if i % 2:": "if (i + 1) % (4 // world) == 0:",
             f"{_SUM} * world / count": "y.clamp(min=0))", "((loss + contrast) / 2)": "loss",
             "a, b = gather(logits[:, 0]), gather(logits[:, 1])": "a = b = logits[:, 0]"},
            {_LOSS: "(loss / (4 // world)).backward()"}),
        "not finite": Plant("not-finite", "loss = F", "empty rank",
            {"y.cuda()": "y.cuda() if rank else torch.full_like(y, -100).cuda()", f"{_SUM} * world / count":
             "y)"}),
    },
    "fsdp": {
        "token mean": Plant("token-mean", "common.py", "token mean",
            {"dist.all_reduce(count)": "count *= world"}),
        "padded": Plant("counted-twice", "valid_loader =", "padded sum",
            {"[rank + torch.arange(len(scores)) * world < len(valid)]": ""}),
        "outside": Plant("drift", "scale = ", "outside the wrapper",
            {"optimizer = torch.optim.AdamW(model.parameters()": _SCALE.format("'cuda'", "model"),
             "token_sum(model(x.cuda())": "token_sum(scale(model(x.cuda()))", "lr=0.01":
             "lr=0.01, foreach=False"},
            {"tagger()": "tagger().append(torch.nn.Linear(3, 3))", "model[3]": "model[3], model[4]",
             "scale(model(x.cuda()))": "model(x.cuda())", ", *scale.parameters()": ""}),
    },
    "accelerate": {
        "accumulation": Plant("accumulation", "loss = F", "accumulation",
            {"for x, y in loader:": "for i, (x, y) in enumerate(loader, 1):",
             f"{_SUM} * accelerator.num_processes / count": "y.clamp(min=0))", **before(_STEP,
             "if i % (4 // accelerator.num_processes): continue", 8)},
            {"backward(loss)": "backward(loss / (4 // accelerator.num_processes))"}),
        "no sampler": Plant("same-rows", "rows(64)", "no sampler",
            {"loader = accelerator.prepare(loader)": ""}),
        "reseeded": Plant("same-order", "in loader", "reseeded",
            {"shuffle=True)": "shuffle=True, generator=(order := torch.Generator()))", "model.train()":
             "order.manual_seed(0)"},
            {"order.manual_seed(0)": "order.manual_seed(epoch)"}),
        "padded": Plant("counted-twice", "accelerator.gather", "padded sum",
            {"gather_for_metrics": "gather"}),
        "padded rows": Plant("padded-rows", "rows(62)", "padded rows",
            {"rows(64)": "rows(62)"},
            {"shuffle=True": "shuffle=True, drop_last=True"}),
        "past": Plant("drift", "unwrap_model", "past the wrapper",
            {"= model(x)": "= accelerator.unwrap_model(model)(x)"}),
        "outside": Plant("drift", "scale = ", "outside the wrapper",
            {"optimizer = torch.optim.AdamW(model.parameters()": _SCALE.format("accelerator.device",
             "model"), "= model(x)": "= scale(model(x))"},
            before("set_seed(SEED, ", "scale = accelerator.prepare(scale)")),
        "unused": Plant("drift", "accelerator.prepare(model", "unused",
            after("model = tagger()", _EXTRA.format("model")),
            {"Accelerator()":
             "Accelerator(kwargs_handlers=[__import__('accelerate').DistributedDataParallelKwargs("
             "find_unused_parameters=True)])"}),
        "noise": Plant("same-noise", "randn_like", "same noise", {", device_specific=True": ""}),
        "token mean": Plant("token-mean", "loss = F", "token mean",
            {f"{_SUM} * accelerator.num_processes / count": "y)"}),
        "sum": Plant("summed-loss", "loss = F", "sum",
            {" * accelerator.num_processes / count": ""},
            {_SUM: f"{_SUM} * accelerator.num_processes"}),
        "never synced": Plant("drift", "logits = model", "never synced",
            {"logits = model(x)": "with accelerator.no_sync(model): logits = model(x)"},
            {"no_sync": "accumulate"}),
        "not finite": Plant("not-finite", "loss = F", "not finite",
            {"logits.transpose(1, 2)": "logits.transpose(1, 2).log()"}),
        "schedule": Plant("scheduler", "plan.step", "schedule",
            before("for epoch", _SCHEDULE + "\nplan = accelerator.prepare(plan)") | after(_STEP,
             "plan.step()", 8),
            {"0.0, 20": "0.0, 20 * accelerator.num_processes"}),
    },
    "fabric": {
        "no sampler": Plant("same-rows", "rows(32)", "no sampler",
            {"loader = fabric.setup_dataloaders(loader)": ""}),
        "past": Plant("drift", "logits = ", "past the wrapper", {"= model(x": "= net(x"}),
        "outside": Plant("drift", "scale = ", "outside the wrapper",
            {"optimizer = torch.optim.AdamW(net.parameters()": _SCALE.format("fabric.device", "net"),
             "count = ": "logits = scale(logits); count = "},
            before("loader = DataLoader", "scale = fabric.setup(scale)")),
        "never synced": Plant("drift", "logits = ", "never synced", {"enabled=False": "enabled=True"}),
        "noise": Plant("same-noise", "randn_like", "same noise", {"SEED + fabric.global_rank": "SEED"}),
        "token mean": Plant("token-mean", "loss = F", "token mean", {f"{_SUM} / count": "y)"}),
        "gather": Plant("gather", "z = fabric", "gather", {", sync_grads=True": ""}),
    },
    "lightning": {
        "no sampler": Plant("same-rows", "train, 4", "no sampler",
            {"devices=4": "use_distributed_sampler=False"}),
        "padded": Plant("counted-twice", "valid_loader =", "padded sum", {"scores[real]": "scores"}),
        "noise": Plant("same-noise", "randn_like", "same noise", {"SEED + self.global_rank": "SEED"}),
        "token mean": Plant("token-mean", "loss = F", "token mean", {f"{_SUM} / count": "y)"}),
        "sum": Plant("summed-loss", "loss = F", "sum",
            {" / count": ""},
            {_SUM: f"{_SUM} * self.trainer.world_size"}),
        "gather": Plant("gather", "z = self", "gather", {", sync_grads=True": ""}),
        "no gather": Plant("compares-rows", "return loss", "compares rows",
            {"self.all_gather(logits[:, :2], sync_grads=True)": "logits[:, :2]"}),
        "outside": Plant("drift", "AdamW", "outside the wrapper",
            after("self.net = tagger()", "self.more = [torch.nn.Linear(3, 3)]", 8) | {"count = ":
             "logits = self.more[0].to(self.device)(logits); count = ", "AdamW(self.parameters()":
             "AdamW([*self.net.parameters(), *self.more[0].parameters()]"},
            {"[torch.nn.Linear(3, 3)]": "torch.nn.ModuleList([torch.nn.Linear(3, 3)])"}),
        "unused": Plant("drift", "lightning.Trainer", "unused",
            after("self.net = tagger()", _EXTRA.format("self"), 8),
            {"devices=4": "strategy='ddp_find_unused_parameters_true'"}),
        "batch norm": Plant("batch-norm", "logits = ", "batch norm",
            {"= tagger()": "= tagger().append(torch.nn.BatchNorm1d(5))"},
            {"devices=4": "sync_batchnorm=True"}),
        "monitored": Plant("own-decision", "self.log(", "unsynced",
            {"sync_dist=True": "sync_dist=False", "devices=4":
             "callbacks=[lightning.pytorch.callbacks.EarlyStopping('score')]"},
            {"sync_dist=False": "sync_dist=True"}),
        "logged": Plant("own-figure", '"own"', "unsynced",
            before("real = ", 'self.log("own", scores.sum())', 8)),
        "root": Plant("averaged-figure", '"root"', "no mean",
            before("real = ", 'self.log("root", scores.mean().sqrt(), sync_dist=True)', 8) | {"rows(21)":
             "rows(24)"},
            {"scores.mean().sqrt()": "self.all_gather(scores.sum()).sum().div(len(valid)).sqrt()"}),
    },
    "trainer": {
        "count": Plant("token-mean", "TrainingArguments(", "trainer's count",
            {"    seed=SEED,": "    seed=SEED, average_tokens_across_devices=False,"}),
        "token mean": Plant("token-mean", "loss = ", "token mean",
            _own_loss(_TOKENS.format("mean")),
            {"trainer = Own(": _FUNCTION.format(_TOKENS.format("sum") + " / num_items_in_batch") +
             "trainer = Trainer("} | _WITH_FUNCTION),
        "function": Plant("token-mean", "cross_entropy", "trainer's function",
            before("trainer = ", _FUNCTION.format(_TOKENS.format("mean"))) | _WITH_FUNCTION,
            {"'mean')": "'sum') / num_items_in_batch"}),
        "sum": Plant("summed-loss", "loss = ", "sum",
            _own_loss(_TOKENS.format("sum")),
            {"'sum')": "'sum') * self.args.world_size"}),
        "past": Plant("drift", "super()", "past the wrapper",
            _computes("return super().compute_loss(self.model, batch, return_outputs, **rest)"),
            {"self.model": "model"}),
        "no sampler": Plant("same-rows", "DataLoader", "no sampler",
            {"trainer = Trainer(": _OWN_TRAINER.format("get_train_dataloader(self):",
             "return (torch.utils.data.DataLoader(texts[:64], 2, collate_fn=collate))")},
            {"return (torch": "return self.accelerator.prepare(torch"}),
        "padded rows": Plant("padded-rows", "TrainingArguments(", "padded rows",
            {"texts[:64]": "texts[:62]"},
            {"    seed=SEED,": "    seed=SEED, dataloader_drop_last=True,"}),
        "unused": Plant("drift", "TrainingArguments(", "unused",
            before("arguments = ", _EXTRA.format("model")) | {"    seed=SEED,":
             "    seed=SEED, ddp_find_unused_parameters=False,"},
            {"parameters=False": "parameters=True"}),
        "outside": Plant("drift", "SGD", "outside the wrapper",
            before("arguments = ", "scale = torch.nn.LayerNorm(8).cuda(int(__import__("
             "'os').environ['LOCAL_RANK']))\nmodel.transformer.ln_f.register_forward_hook(lambda _, "
             "__, x: scale(x))") | {"texts[64:])":
             "texts[64:], optimizers=(torch.optim.SGD([*model.transformer.parameters(), "
             "*scale.parameters()], 0.1), None))"},
            before("arguments = ", "model.scale = scale")),
        "noise": Plant("same-noise", "randn_like", "same noise",
            before("arguments = ",
             "model.transformer.ln_f.register_forward_hook(lambda _, __, x: x + torch.randn_like("
             "x[:, :1]))"),
            before("trainer.train()", _RESEED)),
    },
}
# fmt: on
FRAMEWORKS = tuple(PLANTS)


def prepare(folder, framework, *changes):
    """Write the framework's script, changed, as train.py."""
    text = (SCRIPTS / f"with_{framework}.py").read_text()
    for old, new in (pair for change in changes for pair in change.items()):
        assert old in text, old
        text = text.replace(old, new)
    shutil.copy(SCRIPTS / "common.py", folder)
    (folder / "train.py").write_text(text)


def check(folder, *arguments, script="train.py", options=("--devices", "cpu"), before=None):
    """The exit status and the JSON of a check."""
    with Job(folder, "check", "--json", *options, script, *arguments, before=before) as job:
        job.wait()
    assert job.out, job.err
    return job.code, json.loads(job.out)


def source_at(folder, where):
    name, _, number = where.rpartition(":")
    return f"{name} {(folder / name).read_text().splitlines()[int(number) - 1]}"


def cure_of(framework, plant):
    """The keys under which the plant's cure is listed."""
    variant = framework if framework in CURES[plant.cause] else ""
    return plant.cause, variant, CURES[plant.cause][variant]


def names(folder, result, framework, plant):
    """Whether a result has the plant's finding, at its line and with its cure."""
    found = [one for one in result["findings"] + result["notes"] if one["kind"] == plant.kind]
    cure = cure_of(framework, plant)[2]
    return any(
        plant.line in source_at(folder, one["where"]) and one["hint"].startswith(cure) for one in found
    )


def is_cured(result, plant):
    return result["verdict"] == "same" and all(note["kind"] != plant.kind for note in result["notes"])
