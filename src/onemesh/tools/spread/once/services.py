"""Trackers, uploads, downloads and preprocessing with caches happen once."""

import functools
import inspect
import os
import re
import sys
from typing import Any

import cloudpickle

from onemesh._torch.patches import Patches
from onemesh.job.comm import wire
from onemesh.tools.imports import when_imported
from onemesh.tools.sandbox.interception import Call, Handler
from onemesh.tools.sandbox.services import switch_off_trackers
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.lead import Lead
from onemesh.tools.spread.once.proxy import gathered, host, host_instances

_REQUESTS = (
    "requests:Session.request(self, method)",
    "urllib.request:OpenerDirector.open(self, fullurl, data)",
    *(f"{package}:Client.send(self, request)" for package in ("httpx", "httpx2")),
)
_HOSTED = (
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
_HUB_CHANGES = re.compile(r"(create|upload|delete|update|move|preupload|super_squash)_")
_MLFLOW_CALLS = re.compile(r"(?!_|autolog)")  # that one adds callbacks, which all ranks need


def install(lead: Lead, undo: Patches) -> None:
    hosted = functools.partial(host, lead)
    handlers: dict[str, Handler] = dict.fromkeys(_HOSTED, hosted)
    for signatures, handler in ((_REQUESTS, _request), (_DATA_SETS, _data_set), (_DOWNLOADS, _download)):
        handlers |= dict.fromkeys(signatures, functools.partial(handler, lead))
    handlers["fsspec.asyn:sync(loop, func)"] = functools.partial(_bucket, lead)
    handlers["wandb:init()"] = functools.partial(_wandb, lead)
    for kind in ("Image", "Histogram", "Video", "Table"):  # they know a tensor by the name of its class
        handlers[f"wandb:{kind}.__init__(self)"] = lambda call: _with_whole(
            call.original, *call.args, **call.kwargs
        )
    callers.intercept(handlers)
    if not lead.leads:
        switch_off_trackers({"comet", "neptune"})

    def host_all(module: Any, owner: str, wanted: re.Pattern[str]) -> None:
        members = vars(getattr(module, owner) if owner else module).items()
        ours = (name for name, it in members if inspect.isfunction(it) and it.__module__ == module.__name__)
        names = list(filter(wanted.match, ours))
        signatures = [f"{module.__name__}:{name}()" for name in names]  # those of a default instance too
        signatures += [f"{module.__name__}:{owner}.{name}(self)" for name in names if owner]
        callers.intercept(dict.fromkeys(signatures, hosted))

    when_imported("huggingface_hub.hf_api", lambda module: host_all(module, "HfApi", _HUB_CHANGES))
    when_imported("mlflow.tracking.fluent", lambda module: host_all(module, "", _MLFLOW_CALLS))
    when_imported("mlflow.tracking.client", lambda module: host_instances(lead, module.MlflowClient))
    when_imported("smtplib", lambda module: host_instances(lead, module.SMTP))


def _request(lead: Lead, call: Call) -> Any:
    """A thread's download changes nothing, and so need not wait for rank 0."""
    request = call.get("request") or call.get("fullurl")
    sent = getattr(request, "data", None) or getattr(request, "_content", None) or call.get("data")
    method = call.get("method") or getattr(request, "method", None) or ("POST" if sent else "GET")
    if method.upper() in ("GET", "HEAD") and callers.scope() is not Scope.SCRIPT:
        return call.run()
    url = getattr(request, "url", None) or getattr(request, "full_url", request)
    return host(lead, call, about=request and (str(url), sent))


def _bucket(lead: Lead, call: Call) -> Any:
    is_web = "implementations.http" in str(getattr(call.get("func"), "__module__", ""))
    return call.run() if is_web or callers.scope() is not Scope.SCRIPT else host(lead, call)


def _download(lead: Lead, call: Call) -> Any:
    """A machine with a disk of its own fills its own cache."""
    path = host(lead, call) if callers.scope() is Scope.SCRIPT else ""
    with callers.own():
        return call.run() if isinstance(path, str) and not os.path.exists(path) else path


def _data_set(lead: Lead, call: Call) -> Any:
    """A `map` without processes runs on all ranks, since its function may fill a dict or call a model."""
    in_place = call.name.endswith(".map") and not call.get("num_proc", 15)
    if in_place or callers.scope() is not Scope.SCRIPT:
        return call.run()
    if call.get("streaming"):
        with callers.own():
            return call.run()
    make = call.original
    call.original = lambda *args, **kwargs: wire.dumps(make(*args, **kwargs), cloudpickle.dumps)
    return wire.loads(host(lead, call))  # this opens its files, which rank 0 may have to send


def _wandb(lead: Lead, call: Call) -> Any:
    """The other ranks have a run that is switched off, with the name and the settings of the real one."""
    runs = []

    def act() -> Any:
        runs.append(run := call.run())
        return {"id": run.id, "name": run.name, "config": run.config.as_dict()}, run.dir

    if callers.scope() is not Scope.SCRIPT:
        return call.run() if lead.leads else call.run(mode="disabled")
    settings, folder = lead.change(call.name, act)
    if not runs:
        runs.append(call.run(**settings, mode="disabled"))
        type(runs[0]).name, type(runs[0]).dir = property(lambda _: settings["name"], lambda *_: None), folder
    sys.modules["wandb"].log = runs[0].log = functools.partial(_with_whole, runs[0].log)  # type: ignore[attr-defined]
    return runs[0]


def _with_whole(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*gathered(args), **gathered(kwargs))
