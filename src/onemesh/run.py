"""`om.Run`: the front of the library. Each member hands its work to the module that does it."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from onemesh._torch import graphs
from onemesh._torch.patches import Patches
from onemesh._util import pytree
from onemesh.errors import InvalidArgumentError, require_integer
from onemesh.job import devices, preemption
from onemesh.job.comm import mesh_shape
from onemesh.job.comm.agreement import require_same
from onemesh.job.comm.group import Job
from onemesh.job.comm.mesh import init_mesh
from onemesh.job.devices import Device, Precision
from onemesh.job.join import join
from onemesh.step.collectives import combining, contexts, foreign, metrics
from onemesh.step.collectives.mean_weights import Weights
from onemesh.step.current import generators
from onemesh.step.current import step as steps
from onemesh.step.current.batch import Batch
from onemesh.step.current.step import Step
from onemesh.step.data import arguments
from onemesh.step.data.loader import Loader
from onemesh.step.data.loader_state import LoaderRegistry
from onemesh.step.data.resuming import Resuming
from onemesh.step.data.row_slicing import Division
from onemesh.step.data.split import Splitter
from onemesh.step.gradients.backward import Backward
from onemesh.step.models.placing import Models
from onemesh.tensor.context import context

if TYPE_CHECKING:
    from onemesh.state.checkpoint import Checkpoints, LoadedWeights
    from onemesh.state.logs import Logger

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

_current: "Run | None" = None
_loggers = itertools.count()


class Run:
    """One training run, on however many ranks the script was started with.

    One Run is active in a process. `close()`, the end of its `with` block or a new Run undoes all that
    it changed in torch.

    Args:
        seed: Seeds torch, NumPy and `random`, alike on all ranks.
        device: `auto`, `cpu`, `cuda` or an `om.Device`.
        precision: `fp32` (no autocast), `bf16`, or `fp16` (also spelled `amp`).
        exact: By default every rank sees the whole batch, and holds its shard. With False each sees only its
            own rows, as plain tensors, as under DDP.
        timeout: Seconds after which ranks that wait for an idle one end the job.
        mesh: How the ranks are arranged, as `"replicate=2,shard=4,tensor=2"` or a dict. `--mesh` and
            ONEMESH_MESH come first. By default all lie along `shard`.

    Example:
        ```py
        run = om.Run(seed=0)
        model = run.model(Net())
        opt = torch.optim.AdamW(model.parameters())
        for x, y in run.loader(train_set, batch_size=64, shuffle=True):
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
        ```
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        device: Device | torch.device | str = "auto",
        precision: Precision | str = "fp32",
        exact: bool = True,
        timeout: float = 600,
        mesh: str | Mapping[str, int] | None = None,
    ) -> None:
        global _current
        precision = Precision(precision)
        seed = require_integer("seed", seed, 0, 2**64 - 1)
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InvalidArgumentError(f"timeout must be a positive number of seconds, not {timeout!r}")
        chosen, axes = devices.choose(device), mesh_shape.choose(mesh)
        if _current is not None:
            _current.close()
        job = join(chosen.device, chosen.dist_backend, timeout)
        self._state = step = Step(init_mesh(job, axes, job.backend), chosen, precision, seed, bool(exact))
        steps.started(step)
        everyone = job.exchange({"seed": seed, "precision": precision.value, "exact": step.exact}, "Run")
        for name in everyone[0]:
            hint = "ranks draw different numbers for their rows from one seed" if name == "seed" else None
            rule = f"pass om.Run the same {name}, but it is"
            require_same([settings[name] for settings in everyone], rule, hint, InvalidArgumentError)
        torch.manual_seed(seed)
        generators.seed_host(seed)

        self._patches = patches = Patches()
        step.start(patches)
        self._weights = Weights(step.deferred)
        self._backward = Backward(step, self._weights, patches)
        self._splitter, self._loaders = Splitter(step, self._backward), LoaderRegistry(step)
        self._resuming = Resuming(step, self._loaders, patches)
        foreign.watch(step, patches)
        graphs.allow_autocast_switches(patches)
        self._loggers: list[Logger] = []
        self._models = Models(step, self._backward.parameters, patches)
        patches.callback(atexit.unregister, atexit.register(self.close))
        _current, steps.active = self, step

    def close(self) -> None:
        """Finish pending work, and undo all that this Run changed in torch. Models keep their weights."""
        global _current
        if _current is self:
            try:
                self._state.deferred.settle()
            finally:
                _current = steps.active = None
                self._patches.close()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run(rank {self.rank} of {self.world_size}, {self.device}, {self.precision})"

    def _require_open(self) -> None:
        if _current is not self:
            raise InvalidArgumentError(
                "this Run is closed",
                hint="`close()`, the end of its `with` block and a new Run each close it",
            )

    @property
    def _step(self) -> Step:
        self._require_open()
        return self._state

    @property
    def rank(self) -> int:
        """This process's number among all ranks."""
        return self._state.mesh.job.rank

    @property
    def local_rank(self) -> int:
        """This process's number among the ranks of its machine."""
        return self._state.mesh.job.identity.local_rank

    @property
    def world_size(self) -> int:
        """The number of ranks; 1 under `alone`."""
        return self._state.mesh.job.size

    @property
    def mesh(self) -> DeviceMesh | None:
        """The ranks along `replicate`, `shard` and `tensor`; None on one rank."""
        return self._state.mesh.devices if self.world_size > 1 else None

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        """This rank's device. A GPU is made current, so a bare `.cuda()` lands on it."""
        return self._state.device.device

    @property
    def precision(self) -> Precision:
        """The precision of placed models' forward passes."""
        return self._state.precision

    @property
    def batch(self) -> Batch | None:
        """The batch that a loader, `split` or `microbatches` gave last, until its loop ends."""
        return self._state.batch

    def model(
        self,
        module: M,
        *,
        shard: bool | Sequence[type[nn.Module]] = False,
        recompute: bool = False,
        offload: bool = False,
        tensor_plan: Mapping[str, str] | None = None,
    ) -> M:
        """Place a model: the same object, on the device, with rank 0's weights.

        Call it for each model, before making its optimizer, and again after adding parameters.

        Args:
            module: The model. One built on the `meta` device gets storage and initial values.
            shard: True, or a list of block classes, lays the weights out on the mesh, with FSDP2.
            recompute: Keep only each block's input, and run the block again in backward.
            offload: A sharded model's weights, gradients and optimizer state rest on the host.
            tensor_plan: Which linear layers the `tensor` axis splits, as `{"*.up": "columns", "*.down":
                "rows"}`. By default a Hugging Face model's own plan, or one found from the structure.
        """
        self._require_open()
        self._models.place(module, shard, recompute, offload, tensor_plan)
        return module

    def loader(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        whole_batch: bool = False,
        microbatch: int | None = None,
        parts: int | None = None,
        name: str | None = None,
        resume: str = "replay",
        sequence_dim: int | None = None,
        **dataloader_args: Any,
    ) -> Loader:
        """A loader of global batches. Each rank sees all of one, and holds its shard on its device.

        Args:
            dataset: A data set, a `DataLoader`, an iterable, a function that makes one, or `om.Lanes`.
            batch_size: Rows over all ranks. None for a stream that yields whole batches.
            shuffle: Whether each epoch has an order of its own, which the seed sets.
            whole_batch: Have every rank read all samples, as for samples that cannot be pickled.
            microbatch: Give an iterable of parts in place of each batch, with at most so many rows on a rank.
                The loop over them is as one over `microbatches`.
            parts: The same with so many parts, each collated by itself, and a batch of its own.
            name: Sets the order, so that loaders of one name and length stay paired. It also keeps the
                random numbers from depending on other loaders.
            resume: How a stream or a lane goes on in mid-epoch: `replay` reads the earlier samples again, and
                is exact; `state` uses its own `state_dict`, at once. With `epoch`, any loader begins that
                epoch again, and so may have other settings than at the save.
            sequence_dim: The dim that the `context` axis shards. By default the token ids' longest.
            **dataloader_args: As for `DataLoader`. A `sampler` or `batch_sampler` describes global batches.
        """
        plan = arguments.plan(
            dataset, batch_size, shuffle, dataloader_args, whole_batch, microbatch, parts, name, resume
        )
        generator = dataloader_args.get("generator") or getattr(dataset, "generator", None)
        generator = None if plan.seed is None else generator
        if sequence_dim is not None:
            require_integer("sequence_dim", sequence_dim, -64, 63)
        loop = dataclasses.replace(self._splitter.parts, sequence_dim=sequence_dim)
        return Loader(self._step, self._loaders, self._resuming, loop, plan, generator)

    def split(self, batch: Any) -> Any:
        """A global batch that no loader made, sharded as a loader's is. It becomes the current batch.

        Args:
            batch: The same global batch on every rank, or a function that makes it.
        """
        self._require_open()
        return self._splitter.split(batch)

    def microbatches(self, batch: T, size: int | None = None, *, parts: int | None = None) -> Iterator[T]:
        """Cut tensors that share their first dim into parts, for gradient accumulation.

        Call `run.backward` once per part, on its undivided loss. The last call completes the whole batch's
        gradient and returns its loss; the others return their part's.

        Args:
            batch: Tensors, arrays and lists with an entry per row, also in tuples, dicts and dataclasses.
            size: The most rows on a rank at a time. The result is the uncut batch's. A step that a cut would
                change, as BatchNorm or in-batch negatives do, is an error that names `parts`.
            parts: In its place, the number of parts, whatever the ranks. Each is a batch of its own, and
                weighs its `weight`, else its loss's one divisor, else its rows.
        """
        self._step.forbid_in_part("run.microbatches")
        return self._splitter.microbatches(batch, Division.of(size, parts, "the size of a microbatch"))

    def backward(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor | None = None,
        *,
        inputs: torch.Tensor | Sequence[torch.Tensor] | None = None,
        retain_graph: bool = False,
    ) -> torch.Tensor:
        """`loss.backward()`, with the loss scale of fp16 and the weighing of microbatches.

        Args:
            loss: That of the batch, or of a microbatch. Under `exact=False`, of this rank's rows.
            weight: How many items such a part's mean is over. By default, what it was divided by; under
                `exact=False`, its rows. A whole batch needs none, and with 0 gets no gradient.
            inputs: As for `Tensor.backward`.
            retain_graph: As for `Tensor.backward`.

        Returns:
            The loss of the whole batch, detached.
        """
        self._require_open()
        return self._backward(loss, weight, inputs, retain_graph)

    def mean(self, x: T, weight: float | torch.Tensor | None = None) -> T:
        """The elementwise mean of the ranks' own tensors or numbers, by `weight`.

        While a batch is current, `x` is of all its rows already, and stays as it is. See `sum`.
        """
        result: T = combining.mean(self._step, x, weight, self._weights)
        return result

    def sum(self, x: T) -> T:
        """The elementwise sum of the ranks' own tensors or numbers. A batch's tensor counts once.

        While a batch is current it gives what one rank gives, and refuses a value that differs among the
        ranks. After a loop it refuses one that is alike on all and not zero, since that is a total already.
        Under `using(None)`, and with `exact=False`, it adds whatever it gets.
        """
        result: T = combining.total(self._step, x)
        return result

    def gather(self, x: Any, *, pad_value: float = 0) -> Any:
        """`x` with a batch's tensors whole on every rank, so that one rank alone can read them.

        The ranks' own values are joined where `sum` would add them: tensors and arrays on dim 0, padded with
        `pad_value` on the others, and so are an `om.PerRow`, a list without tensors and a tuple of strings.
        Numbers and 0-dim tensors are stacked by rank. Other containers are walked, and keep their type.
        """
        return combining.gathered(self._step, x, pad_value)

    def metric(self, metric: M) -> M:
        """The same torchmetrics `Metric` or `MetricCollection`, on the device, counting each row once.

        A metric that is updated from batches needs only `.to(run.device)`. This call also merges what each
        rank has counted by itself, under `using(None)` or `exact=False`; all ranks then call `compute()`.
        """
        metrics.adopt(self._step, metric)
        return metric

    def logger(
        self, folder: str | os.PathLike[str], *, to: Iterable[Any] = (), config: Any = None
    ) -> "Logger":
        """A logger of metrics. All ranks call it as `log(step, loss=loss)`; put it in a checkpoint's state.

        Args:
            folder: Where rank 0 writes `metrics.jsonl`. It is refused if another job is logging there.
            to: Trackers: `"tensorboard"`, `"wandb"`, `"mlflow"`, and functions of `(step, values)`.
            config: The run's settings, as a mapping, a dataclass or an `argparse.Namespace`. Tokens,
                passwords and other secrets in it are hidden.
        """
        from onemesh.state.logs import Logger
        from onemesh.state.storage.claims import claim_log

        step = self._step
        logger = Logger(step.mesh.job, step.pace.start(), next(_loggers), claim_log, folder, to, config)
        self._loggers.append(logger)
        self._patches.callback(logger.close)
        return logger

    def broadcast(self, obj: T) -> T:
        """Rank 0's object, on every rank."""
        result: T = contexts.broadcast(self._step, obj)
        return result

    def barrier(self) -> None:
        """Wait until all ranks are here."""
        self._step.mesh.job.barrier("barrier")

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on rank 0 alone."""
        if self.is_main:
            for logger in self._loggers:
                logger.clear_line()
            print(*args, **{"flush": True, **kwargs})

    def should_stop(self) -> bool:
        """Whether the job was asked to end (SIGTERM), and so should save. All ranks get the same answer.

        Call it on all ranks, once per step or less often. It costs one small exchange between the hosts.
        """
        return preemption.should_stop(self._step.mesh.job)

    def main_first(self) -> AbstractContextManager[None]:
        """A block that rank 0 runs before the others do: for downloads and caches."""
        return contexts.main_first(self._step)

    def alone(self) -> AbstractContextManager[None]:
        """A block for work that one rank does by itself: a world of one, with whole batches.

        To use a batch's tensors in it, `gather` them before. Random state, buffers and loaders' positions are
        as before when it ends.
        """
        return contexts.alone(self._step, self._backward.parameters.live())

    def together(self) -> AbstractContextManager[None]:
        """A block whose exception on any rank is raised on all, so that all can catch it and go on."""
        return contexts.together(self._step)

    def using(self, batch: Batch | None) -> AbstractContextManager[None]:
        """A block in which an earlier value of `run.batch`, or None, is the current batch.

        Under None, plain values are each rank's own, such as times, and `sum` and its kin combine them.
        """
        if batch is not None and not isinstance(batch, Batch):
            raise InvalidArgumentError(
                f"run.using takes a value of `run.batch`, or None, not a {type(batch).__name__}",
                hint="keep `batch = run.batch` right after the loader has given the rows",
            )
        return self._step.current.using(batch)

    @contextlib.contextmanager
    def rows(self, dim: int | None, *, copies: int = 1) -> Iterator[None]:
        """A hint for how to shard the tensors that are made inside the block. It changes only the speed.

        Args:
            dim: The dim that has the rows, which may be longer, as in `[rows * heads, ...]`. With None they
                stay whole, and under `exact=False` all ranks draw the same numbers.
            copies: How often that dim runs through the rows: 2 for `torch.cat([x, x])`.
        """
        if dim is not None and not isinstance(dim, int):
            raise InvalidArgumentError(f"run.rows takes the number of a dim, or None, not {dim!r}")
        before = context.rows_dim, context.rows_copies
        with self._step.keys.shared() if dim is None else contextlib.nullcontext():
            context.rows_dim, context.rows_copies = dim, require_integer("copies", copies, 1)
            try:
                yield
            finally:
                context.rows_dim, context.rows_copies = before

    def to_device(self, nest: T) -> T:
        """Tensors, also in lists, dicts and dataclasses, on this rank's device."""
        result: T = self._state.device.nest_to_device(nest)
        return result

    def autocast(self) -> AbstractContextManager[Any]:
        """Autocast to the Run's precision, for work outside a placed model's forward."""
        return self._state.device.precision_context(self.precision)

    def save(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        keep: int | None = None,
        wait: bool = True,
        trainable_only: bool = False,
    ) -> Any:
        """Add a numbered checkpoint under `path`, which any number of ranks can load, and return its folder.

        That is a `Path`, or under a URL a string.

        Args:
            path: A folder that all ranks see, or a URL such as `s3://bucket/run`.
            state: Modules, optimizers, anything with `state_dict`, tensors and plain values, by name. The
                run's random state and loss scale are added. Gradients are not.
            keep: Once this one is complete, delete all but the newest `keep`.
            wait: False returns once the state is copied. A failure is then raised by the next `save`,
                `load`, `resume` or `close`, or at exit.
            trainable_only: Leave out frozen weights.
        """
        from onemesh.state.logs.logger import marks

        job, own = self._job_for("run.save", state), self.state_dict() | {"logs": marks(self._loggers)}
        return self._checkpoints.save(
            job, path, state, own, keep=keep, wait=wait, trainable_only=trainable_only
        )

    def load(
        self, path: str | os.PathLike[str], state: MutableMapping[str, Any], *, run_state: bool | None = None
    ) -> None:
        """Restore `state` in place from the newest checkpoint under `path`, or the one that it names.

        Plain values are replaced in the dict. Nothing changes if the checkpoint is damaged or does not fit.

        Args:
            path: A folder of checkpoints, or one checkpoint.
            state: All or some of the members that were saved.
            run_state: True also restores the run's seed, random state and loss scale, as `resume` does.
        """
        own = self._checkpoints.load(self._job_for("run.load", state), path, state)
        if run_state:
            self._restore(own, resumes=False, members=state)

    def resume(self, path: str | os.PathLike[str], state: MutableMapping[str, Any]) -> bool:
        """Go on from the newest checkpoint that is whole and has finite weights, with its random state.

        Newer ones are passed over with a warning, and no later save deletes them. Raises if none is fit.

        Returns:
            False where there is no checkpoint yet, else True.
        """
        from onemesh.state.logs.logger import note_resume

        own = self._checkpoints.resume(self._job_for("run.resume", state), path, state)
        held = {id(member) for _, member in pytree.leaves(dict(state))} if self._loggers else ()
        note_resume([each for each in self._loggers if id(each) in held], own and own.get("logs", {}))
        if own is not None:
            self._restore(own, resumes=True, members=state)
        return own is not None

    def save_weights(
        self,
        model: nn.Module,
        path: str | os.PathLike[str],
        *,
        trainable_only: bool = False,
        max_file_size: int = 5 * 10**9,
    ) -> None:
        """Write a model, sharded or not, as ordinary safetensors.

        Args:
            model: The model.
            path: One file if it ends in `.safetensors`, else a Hugging Face folder with an index.
            trainable_only: Leave out frozen weights.
            max_file_size: The bytes of weights after which a folder gets another file.
        """
        job = self._job_for("run.save_weights")
        self._checkpoints.save_weights(
            job, model, path, trainable_only=trainable_only, max_file_size=max_file_size
        )

    def save_adapter(self, model: nn.Module, folder: str | os.PathLike[str]) -> None:
        """Write a PEFT model's adapter, sharded or not, for `PeftModel.from_pretrained` or `load_weights`."""
        from onemesh.state.checkpoint.adapter_files import save_adapter

        save_adapter(self._job_for("run.save_adapter"), model, folder)

    def load_weights(
        self, model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True, cast: bool = False
    ) -> "LoadedWeights":
        """Load safetensors into a model. Each rank reads only its slices, straight to its device.

        Args:
            model: The model, which may be sharded or on the `meta` device.
            path: One file, or a Hugging Face folder.
            strict: False passes over keys that only the model or only the file has.
            cast: Convert between floating-point dtypes, instead of raising.

        Returns:
            The `missing_keys` and `unexpected_keys` that were passed over.
        """
        job = self._job_for("run.load_weights", model)
        return self._checkpoints.load_weights(job, model, path, strict=strict, cast=cast)

    @functools.cached_property
    def _checkpoints(self) -> "Checkpoints":
        self._require_open()
        from onemesh.state.checkpoint import Checkpoints  # DTensor takes a second to import

        checkpoints = Checkpoints()
        self._patches.callback(checkpoints.close)
        return checkpoints

    def _job_for(self, call: str, state: Any = None) -> Job:
        """The job, for a call that saves or loads `state`, if that is allowed here."""
        from onemesh.state.ema.average import refuse_averaged

        self._step.forbid_in_part(call)
        refuse_averaged(call, state)
        return self._step.mesh.job

    def state_dict(self) -> dict[str, Any]:
        """The run's own state, which checkpoints include: generators, counters and the loss scale."""
        self._require_open()
        return self._resuming.state_dict() | {"scaler": self._backward.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        self._restore(state, resumes=False)

    def _restore(self, state: dict[str, Any], resumes: bool, members: Any = None) -> None:
        self._require_open()
        self._backward.scaler.load_state_dict(state["scaler"])
        self._resuming.load_state_dict(state, resumes, members)
