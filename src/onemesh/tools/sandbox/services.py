"""Keep a script from changing what trackers hold, and what stores hold that it reaches without fsspec."""

import errno
import functools
import os
import re
import sys
import types
from typing import Any, NoReturn

from onemesh._util.import_hook import when_imported
from onemesh.tools.sandbox.interception import Call, intercept
from onemesh.tools.sandbox.permits import Permits, is_under

_MLFLOW_STORES = tuple(
    f"mlflow.tracking.{registry}._get_store_with_resolved_uri(self, resolved_store_uri)"
    for registry in (
        "_tracking_service.registry:TrackingStoreRegistry",
        "_model_registry.registry:ModelRegistryStoreRegistry",
    )
)
_S3_REQUESTS = (
    "botocore.client:BaseClient._make_api_call(self, operation_name, api_params)",
    "aiobotocore.client:AioBaseClient._make_api_call(self, operation_name, api_params)",
)
_HUB_REQUESTS = (
    "huggingface_hub.utils._http:hf_request_event_hook(request)",
    "huggingface_hub.utils._http:UniqueRequestIdAdapter.send(self, request)",  # before version 1
)
_S3_READS = ("Get", "Head", "List", "Select", "CreateSession")
_HUB_CHANGES = re.compile(r"/api/(?!.*(/paths-info|validate-yaml))|/info/lfs/")


def refuse(url: str) -> NoReturn:
    """Stop a write to a URL, in the words in which the kernel stops one to a path."""
    raise PermissionError(errno.EACCES, "Permission denied by onemesh's sandbox", url)


def install(permits: Permits, folder: str) -> None:
    """Refuse changes to stores, and switch trackers off or send them to `folder`, but for `--write`'s."""
    intercept({_S3_REQUESTS: functools.partial(_s3_request, permits)})
    intercept({_HUB_REQUESTS: functools.partial(_hub_request, permits)})
    switch_off_trackers({name for name in ("wandb", "comet", "neptune") if not permits.names(name)})
    if not permits.names("mlflow"):
        os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they are the server's
            os.environ.pop(name, None)
        intercept({_MLFLOW_STORES: functools.partial(_mlflow_store, f"file://{folder}/mlflow")})
    sys.modules["tensorboard.compat.notf"] = types.ModuleType("tensorboard.compat.notf")
    when_imported("tensorboard.compat.tensorflow_stub.io.gfile", _tensorboard_through_fsspec)


def switch_off_trackers(names: set[str]) -> None:
    """Switch off some of wandb, comet and neptune, even if the script passes them `mode="online"`."""

    def in_mode(mode: str) -> Any:
        return lambda call: call.run() if call.get("mode") == "read-only" else call.run(mode=mode)

    if "wandb" in names:
        os.environ["WANDB_MODE"] = "disabled"
        intercept({"wandb:init()": in_mode("disabled")})
    if "comet" in names:
        os.environ.update(COMET_AUTO_LOG_DISABLE="1", COMET_START_ONLINE="0")
    if "neptune" in names:
        kinds = ("Run", "Model", "ModelVersion", "Project")
        intercept({tuple(f"neptune:{kind}.__init__(self)" for kind in kinds): in_mode("debug")})
        intercept({"neptune_scale:Run.__init__(self)": in_mode("disabled")})


def _tensorboard_through_fsspec(gfile: Any) -> None:
    """TensorBoard takes fsspec, which has the view, only if it has neither TensorFlow nor its S3 writer."""
    gfile._REGISTERED_FILESYSTEMS.pop("s3", None)


def _mlflow_store(local: str, call: Call) -> Any:
    """Replace a server by a folder. A store in files is in the overlay already."""
    uri = str(call.get("resolved_store_uri"))
    is_remote = uri.startswith("databricks") or re.match(r"(?!file:|sqlite:)[\w+-]+:", uri)
    return call.run(resolved_store_uri=local) if is_remote else call.run()


def _s3_request(permits: Permits, call: Call) -> Any:
    given = call.get("api_params")
    if "Bucket" in given and not call.get("operation_name").startswith(_S3_READS):
        for each in given.get("Delete", {}).get("Objects", [given]):
            if not is_under(url := f"s3://{given['Bucket']}/{each.get('Key', '')}", permits.urls):
                refuse(url)
    return call.run()


def _hub_request(permits: Permits, call: Call) -> Any:
    request = call.get("request")
    changes = request.method not in ("GET", "HEAD") and _HUB_CHANGES.search(str(request.url))
    if changes and not permits.names("hf"):
        refuse(f"hf://{str(request.url).partition('/api/')[2].partition('?')[0]}")
    return call.run()
