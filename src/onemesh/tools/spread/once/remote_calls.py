"""Trackers, uploads, downloads and preprocessing with caches happen once."""

import functools
import inspect
import os
import re
import sys
from typing import Any

import cloudpickle

from onemesh._util.import_hook import when_imported
from onemesh.job.comm import wire
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.sandbox.services import switch_off_trackers
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.proxy import gathered, on_rank_zero, proxy_instances
from onemesh.tools.spread.once.rank_zero import rank_zero

_REQUESTS = (
    "requests:Session.request(self, method)",
    "urllib.request:OpenerDirector.open(self, fullurl, data)",
    *(f"{package}:Client.send(self, request)" for package in ("httpx", "httpx2")),
)
_ON_RANK_ZERO = (
    *("torch.hub:download_url_to_file()", "urllib.request:urlretrieve()"),
    *("datasets:Dataset.save_to_disk(self)", "datasets:DatasetDict.save_to_disk(self)"),
    *("datasets:Dataset.push_to_hub(self)", "datasets:DatasetDict.push_to_hub(self)"),
    "botocore.client:BaseClient._make_api_call(self)",
    *(f"boto3.s3.transfer:S3Transfer.{name}_file(self)" for name in ("upload", "download")),
)
_DATA_SETS = (
    "datasets:load_dataset()",
    *(f"datasets:Dataset.from_{name}()" for name in ("generator", "csv", "json", "parquet", "text")),
    "datasets:Dataset.map(self)",
)
_DOWNLOADS = (
    "huggingface_hub.file_download:hf_hub_download()",
    "huggingface_hub._snapshot_download:snapshot_download()",
)
# These know a tensor by the name of its class.
_WANDB_MEDIA = tuple(f"wandb:{kind}.__init__(self)" for kind in ("Image", "Histogram", "Video", "Table"))
_HUB_CHANGES = re.compile(r"(create|upload|delete|update|move|preupload|super_squash)_")
_MLFLOW_CALLS = re.compile(r"(?!_|autolog)")  # that one adds callbacks, which all ranks need


def install() -> None:
    callers.intercept(
        {
            _ON_RANK_ZERO: on_rank_zero,
            _REQUESTS: _request,
            _DATA_SETS: _data_set,
            _DOWNLOADS: _download,
            "fsspec.asyn:sync(loop, func)": _bucket,
            "wandb:init()": _wandb,
            _WANDB_MEDIA: lambda call: _with_gathered(call.original, *call.args, **call.kwargs),
        }
    )
    if not rank_zero.is_me:
        switch_off_trackers({"comet", "neptune"})
    when_imported("huggingface_hub.hf_api", lambda module: _all_on_rank_zero(module, "HfApi", _HUB_CHANGES))
    when_imported("mlflow.tracking.fluent", lambda module: _all_on_rank_zero(module, "", _MLFLOW_CALLS))
    when_imported("mlflow.tracking.client", lambda module: proxy_instances(module.MlflowClient))
    when_imported("smtplib", lambda module: proxy_instances(module.SMTP))


def _all_on_rank_zero(module: Any, owner: str, wanted: re.Pattern[str]) -> None:
    """Intercept the `wanted` functions of a module, or the methods of its class `owner`."""
    members = vars(getattr(module, owner) if owner else module).items()
    defined = (name for name, it in members if inspect.isfunction(it) and it.__module__ == module.__name__)
    names = list(filter(wanted.match, defined))
    signatures = [f"{module.__name__}:{name}()" for name in names]  # those of a default instance too
    signatures += [f"{module.__name__}:{owner}.{name}(self)" for name in names if owner]
    callers.intercept({tuple(signatures): on_rank_zero})


def _request(call: Call) -> Any:
    """A thread's download changes nothing, and so need not wait for rank 0."""
    request = call.get("request") or call.get("fullurl")
    sent = getattr(request, "data", None) or getattr(request, "_content", None) or call.get("data")
    method = call.get("method") or getattr(request, "method", None) or ("POST" if sent else "GET")
    if method.upper() in ("GET", "HEAD") and callers.scope() is not Scope.SCRIPT:
        return call.run()
    url = getattr(request, "url", None) or getattr(request, "full_url", request)
    return on_rank_zero(call, about=request and (str(url), sent))


@callers.script_only
def _bucket(call: Call) -> Any:
    is_web = "implementations.http" in str(getattr(call.get("func"), "__module__", ""))
    return call.run() if is_web else on_rank_zero(call)


def _download(call: Call) -> Any:
    """A machine with a disk of its own fills its own cache."""
    path = on_rank_zero(call) if callers.scope() is Scope.SCRIPT else ""
    with callers.local():
        return call.run() if isinstance(path, str) and not os.path.exists(path) else path


@callers.script_only
def _data_set(call: Call) -> Any:
    """A `map` without processes runs on all ranks, since its function may fill a dict or call a model."""
    if call.name.endswith(".map") and not call.get("num_proc", 15):
        return call.run()
    if call.get("streaming"):
        with callers.local():
            return call.run()
    make = call.original
    call.original = lambda *args, **kwargs: wire.dumps(make(*args, **kwargs), cloudpickle.dumps)
    return wire.loads(on_rank_zero(call))  # this opens its files, which rank 0 may have to send


def _wandb(call: Call) -> Any:
    """The other ranks have a run that is switched off, with the name and the settings of the real one."""
    if callers.scope() is not Scope.SCRIPT:
        return call.run() if rank_zero.is_me else call.run(mode="disabled")

    def describe(run: Any) -> tuple[dict[str, Any], str]:
        return {"id": run.id, "name": run.name, "config": run.config.as_dict()}, run.dir

    def imitate(description: tuple[dict[str, Any], str]) -> Any:
        settings, folder = description
        run = call.run(**settings, mode="disabled")
        type(run).name, type(run).dir = property(lambda _: settings["name"], lambda *_: None), folder
        return run

    run = rank_zero.change(call.name, call.run, pack=describe, unpack=imitate)
    sys.modules["wandb"].log = run.log = functools.partial(_with_gathered, run.log)  # type: ignore[attr-defined]
    return run


def _with_gathered(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*gathered(args), **gathered(kwargs))
