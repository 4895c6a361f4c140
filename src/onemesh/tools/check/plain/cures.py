"""What to do about each fault, in the terms of the script's own framework."""

from onemesh.tools.check.plain.trace import Trace

OR_SPREAD = "Or write the script for one device, and start it with `onemesh spread`"
_CURES: dict[str, dict[str, str]] = {
    "no sampler": {
        "": "give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
        "`sampler.set_epoch(epoch)` before each epoch",
        "accelerate": "loop over what `accelerator.prepare(loader)` returns",
        "fabric": "loop over what `fabric.setup_dataloaders(loader)` returns",
        "lightning": "leave `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`",
        "trainer": "return `self.accelerator.prepare(loader)` from `get_train_dataloader`",
    },
    "sampler's rank": {"": "leave out the sampler's `rank` and `num_replicas`: it asks the process group"},
    "sampler's seed": {"": "give the sampler one `seed` and one epoch on all ranks: they divide one order"},
    "own split": {
        "": "split alike on all ranks, as with `random_split(..., torch.Generator().manual_seed(0))`"
    },
    "padded rows": {
        "": "`drop_last=True` on the sampler leaves the rest out instead",
        "accelerate": "`drop_last=True` on the DataLoader leaves the rest out instead",
        "trainer": "`dataloader_drop_last=True` leaves the rest out instead",
    },
    "own sampler": {"": "shuffle with one seed on all ranks, and then take `order[rank::world_size]`"},
    "stream": {
        "": "no sampler divides an IterableDataset: in `__iter__`, keep every `world_size`-th sample from "
        "`rank` on (for Hugging Face's, `split_dataset_by_node`), and seed a generator by the rank",
        "accelerate": "loop over what `accelerator.prepare(loader)` returns",
        "trainer": "return `self.accelerator.prepare(loader)` from `get_train_dataloader`",
    },
    "no loader": {"": "give each rank its own rows, as in `x[rank::world_size]`, or seed it by its rank"},
    "no set_epoch": {
        "": "call `sampler.set_epoch(epoch)` before each epoch's loop",
        "lightning": "Lightning calls `set_epoch` on a loader's `sampler` and `batch_sampler.sampler`: keep "
        "the DistributedSampler in one of those places",
    },
    "one epoch": {"": "pass the epoch's number there, not the same one each time"},
    "new sampler": {"": "the sampler is made anew each epoch, so call `set_epoch(epoch)` on the new one"},
    "reseeded": {"": "seed the sampler's generator once, or with the epoch's number added"},
    "padded sum": {
        "": "evaluate without padding: `sampler=range(rank, len(dataset), world_size)`. Call `model.module` "
        "in that loop, as ranks may differ by a batch, and all-reduce the sums and the count after it",
        "fsdp": "all ranks must run as many batches, so leave the padding out of the sums: a rank's "
        "`i`-th row is real if `rank + i * world_size < len(dataset)`",
        "accelerate": "gather with `accelerator.gather_for_metrics`, which drops the padding",
        "lightning": "leave the padding out of the metric: a rank's `i`-th row is real if "
        "`self.global_rank + i * self.trainer.world_size < len(dataset)`. Or test with `Trainer(devices=1)`",
        "trainer": "use `trainer.evaluate`, or `accelerator.gather_for_metrics`, which drop the padding",
    },
    "past the wrapper": {
        "": "call the DistributedDataParallel object itself, not its `.module` or the model from before it; "
        "move what other methods do into `forward`",
        "accelerate": "call the model that `accelerator.prepare` returned, and unwrap it only to save it",
        "fabric": "call the model that `fabric.setup` returned",
        "trainer": "call the `model` that `compute_loss` is given, not `self.model` or an unwrapped one",
    },
    "outside the wrapper": {
        "": "make it part of the module before that is wrapped, or give it a DDP wrapper of its own",
        "fsdp": "make it part of the module before `fully_shard` is applied to that",
        "accelerate": "pass its module to `accelerator.prepare` too, and call what that returns",
        "fabric": "pass its module to `fabric.setup` too, and call what that returns",
        "lightning": "make it an attribute of the LightningModule in `__init__`, in an `nn.ModuleList` or "
        "`nn.ParameterList` if there are several",
        "trainer": "make it part of the model before the Trainer gets that",
    },
    "never synced": {
        "": "run the step's last forward and backward outside `no_sync()`",
        "accelerate": "use `with accelerator.accumulate(model)`, which leaves the last backward to sync",
        "fabric": "pass `enabled=False` to `no_backward_sync` for the step's last backward",
    },
    "unused": {
        "": "pass `find_unused_parameters=True` to DistributedDataParallel, or freeze what is not used",
        "accelerate": "pass `kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]`",
        "lightning": 'pass `strategy="ddp_find_unused_parameters_true"`',
        "trainer": "pass `ddp_find_unused_parameters=True`",
    },
    "own gradient": {
        "": "look for what changes `.grad` after backward, or a second backward past the wrapper"
    },
    "own rate": {
        "": "step the scheduler on all ranks, and give it a figure that was all-reduced",
        "accelerate": "step the scheduler on all ranks, with a figure from `accelerator.reduce`",
        "lightning": "log the figure that the scheduler monitors with `sync_dist=True`",
    },
    "own weight": {"": "after the model is wrapped, load or change its weights on all ranks or on none"},
    "same noise": {
        "": "once the model and the sampler are made, call `torch.manual_seed(seed + rank)`",
        "accelerate": "once the model is made, call `set_seed(seed, device_specific=True)`",
        "fabric": "once the model is set up, call `torch.manual_seed(seed + fabric.global_rank)`",
        "lightning": "call `torch.manual_seed(seed + self.global_rank)` in `on_fit_start`",
        "trainer": "the Trainer gives all ranks one seed: call `set_seed(args.seed + args.process_index)` in "
        "a callback's `on_train_begin`",
    },
    "same generator": {"": "add the rank to the seed of the generator that this draw uses"},
    "token mean": {
        "": "sum the loss, all-reduce the count of items over the step's batches, and call backward on "
        "`loss_sum * world_size / count`",
        "accelerate": "sum the loss, take `count = accelerator.reduce(count)` over the step's batches, and "
        "pass `loss_sum * accelerator.num_processes / count` to backward",
        "lightning": "sum the loss, and return `loss_sum / self.all_gather(count).float().mean()`",
        "fabric": "sum the loss, and pass `loss_sum / fabric.all_reduce(count.float())` to backward",
        "trainer": "give the Trainer a `compute_loss_func(outputs, labels, num_items_in_batch)` that divides "
        "the summed loss by `num_items_in_batch`, in place of the model's mean or your `compute_loss`",
    },
    "trainer's count": {"": "pass `average_tokens_across_devices=True` to TrainingArguments"},
    "trainer's function": {"": "in `compute_loss_func`, divide the summed loss by `num_items_in_batch`"},
    "sum": {
        "": "take the mean over rows, or multiply the loss by `world_size`",
        "accelerate": "take the mean over rows, or multiply the loss by `accelerator.num_processes`",
        "lightning": "take the mean over rows, or multiply the loss by `self.trainer.world_size`",
        "trainer": "take the mean over rows, or multiply the loss by `self.args.world_size`",
    },
    "scaled": {"": "the ranks' gradients are averaged already: leave the number of ranks out of the loss"},
    "summed gradients": {"": "divide the all-reduced gradients by the number of ranks, and only once"},
    "accumulation": {"": "divide each part's loss by the number of parts that this rank accumulates"},
    "gather": {
        "": "gather with `torch.distributed.nn.functional.all_gather`, which carries gradients back",
        "lightning": "gather with `self.all_gather(x, sync_grads=True)`",
        "fabric": "gather with `fabric.all_gather(x, sync_grads=True)`",
    },
    "compares rows": {
        "": "compute it from all ranks' rows, gathered by `torch.distributed.nn.functional.all_gather`",
        "lightning": "compute it from all ranks' rows, gathered by `self.all_gather(x, sync_grads=True)`",
    },
    "padding": {"": "mask the padding in the model and in the loss, or pad all batches to one length"},
    "clipping": {
        "": "clip once per step, after the gradients are averaged, with one limit for any rank count"
    },
    "backward": {"": "look for a gradient hook, a detached statistic of the batch, or a use of the rank"},
    "empty rank": {
        "": "a rank's share may hold no item that counts: divide a summed loss by the count over all ranks, "
        "or by `count.clamp(min=1)`"
    },
    "not finite": {
        "": "look for a log, a root or a division of 0 there, or a learning rate that is too high"
    },
    "batch norm": {
        "": "for one device's statistics, use `nn.SyncBatchNorm.convert_sync_batchnorm(model)`",
        "lightning": "for one device's statistics, pass `sync_batchnorm=True` to the Trainer",
    },
    "schedule": {
        "": "count the schedule's length in those steps, or step it once",
        "accelerate": "that suits a length that was counted before `prepare`; else multiply it by "
        "`accelerator.num_processes`, or do not prepare the scheduler",
    },
}


def framework(trace: Trace) -> str:
    """The outermost framework that the script uses; empty for plain DDP."""
    sharded = any(facts["sharded"] for step in trace.steps[:1] for facts in step.parameters)
    known = (name for name in ("trainer", "lightning", "fabric", "accelerate") if name in trace.seen)
    return next(known, "fsdp" if sharded else "")


def cure(cause: str, trace: Trace) -> str:
    if cause == "token mean" and (trainer := trace.seen.get("trainer")):
        cause = "trainer's function" if trainer["own_function"] else cause
        cause = cause if trainer["averages"] else "trainer's count"
    return _CURES[cause].get(framework(trace), _CURES[cause][""])
