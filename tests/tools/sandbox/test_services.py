"""Buckets and trackers stay as they were. Each server here is the test's own, on loopback."""

import http.server
import importlib.util
import os
import shutil
import threading

import fsspec
import fsspec.asyn
import pytest
import s3
import torch
from jobs import Job, write

import onemesh as om


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.skip("needs minio")
    server = s3.Server(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def store(server, monkeypatch):
    for name, value in server.variables().items():
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    return server.use()


def plant(store, bucket):
    store.mkdir(bucket)
    store.pipe(
        {f"{bucket}/{key}": key.encode() for key in ("log", "old/a", "old/deep/b", "kept/c", "kept/d")}
    )


def objects(store, bucket):
    store.invalidate_cache()
    return {path.removeprefix(bucket): store.cat(path) for path in store.find(bucket)}


def bucket_work(bucket, local):
    """Returns what it has read."""
    store, seen = fsspec.filesystem("s3", use_listings_cache=False), []
    with fsspec.open(f"s3://{bucket}/log", "a") as log:
        log.write(" and more")
    with store.open(f"{bucket}/new/whole", "wb") as file:
        file.write(b"0123456789")
        seen.append(store.exists(f"{bucket}/new/whole"))
    store.put(str(local), f"{bucket}/new/put")
    store.copy(f"{bucket}/old", f"{bucket}/moved", recursive=True)
    store.rm(f"{bucket}/old", recursive=True)
    store.mv(f"{bucket}/moved/a", f"{bucket}/moved/z")
    store.copy(f"{bucket}/kept/c", f"{bucket}/new/c")
    store.rm(f"{bucket}/kept/c")
    store.touch(f"{bucket}/kept/e")
    fsspec.get_mapper(f"s3://{bucket}/map")["key"] = b"value"
    with pytest.raises(FileNotFoundError):
        store.cat_file(f"{bucket}/old/a")
    seen += [store.exists(f"{bucket}/old"), store.isdir(f"{bucket}/moved"), store.size(f"{bucket}/log")]
    seen.append(store.cat_ranges([f"{bucket}/new/whole", f"{bucket}/kept/d"], [2, 1], [5, 3]))
    for paths in (store.ls(bucket), store.glob(f"{bucket}/**/[bcd]")):
        seen.append(sorted(path.removeprefix(bucket) for path in paths))
    return seen, type(store).__name__, objects(store, bucket)


def test_a_script_finds_what_it_wrote_to_a_bucket(store, sandboxed, tmp_path):
    (local := tmp_path / "local").write_text("local")
    for bucket in ("real", "viewed"):
        plant(store, bucket)
    before, expected = objects(store, "viewed"), bucket_work("real", local)
    assert sandboxed(bucket_work, "viewed", local) == expected
    assert objects(store, "viewed") == before
    assert sandboxed(bucket_work, "viewed", local, write=["s3://viewed"]) == expected
    assert objects(store, "viewed") == objects(store, "real")


def test_what_cannot_be_redirected_is_refused_with_its_url(store, sandboxed):
    def work():
        import botocore.session

        store, client = fsspec.filesystem("s3"), botocore.session.get_session().create_client("s3")
        for call in (
            lambda: client.delete_object(Bucket="guarded", Key="log"),
            lambda: client.delete_objects(Bucket="guarded", Delete={"Objects": [{"Key": "log"}]}),
            lambda: store.call_s3("put_object", Bucket="guarded", Key="log", Body=b""),
            lambda: store.setxattr("guarded/log", note="new"),
            lambda: fsspec.asyn.sync(store.loop, store._rm_file, "guarded/log"),
        ):
            with pytest.raises(PermissionError, match="sandbox: 's3://guarded/log'"):
                call()
        client.put_object(Bucket="guarded", Key="open/new", Body=b"real")
        return client.get_object(Bucket="guarded", Key="log")["Body"].read()

    plant(store, "guarded")
    before = objects(store, "guarded")
    assert sandboxed(work, write=["s3://guarded/open"]) == b"log"
    assert objects(store, "guarded") == before | {"/open/new": b"real"}


def test_a_rehearsal_keeps_the_checkpoints_and_events_in_a_bucket(store, tmp_path):
    pytest.importorskip("torch.utils.tensorboard")
    store.mkdir("runs")
    with om.Run() as run:
        for step in range(2):
            run.save("s3://runs/a", {"step": step, "w": torch.ones(2)})
    before = objects(store, "runs")
    body = """
    import fsspec
    from torch.utils.tensorboard import SummaryWriter
    run, state = om.Run(), {"step": 0, "w": torch.zeros(2).cuda(RANK)}
    assert run.resume("s3://runs/a", state) and state["step"] == 1
    for step in range(5, 8):
        run.save("s3://runs/a", state | {"step": step}, keep=2)
    assert run.resume("s3://runs/a", state) and state["step"] == 7
    with SummaryWriter(f"s3://runs/events/{RANK}") as writer:
        writer.add_scalar("loss", 1.0)
    assert len(fsspec.filesystem("s3").glob("runs/a/*/manifest.json")) == 2
    assert fsspec.filesystem("s3").du(f"runs/events/{RANK}") > 90
    """
    write(tmp_path, body)
    with Job(tmp_path, "rehearse", "-n", 2, "train.py") as job:
        assert job.wait().code == 0, job.err
    assert objects(store, "runs") == before


@pytest.fixture
def listener(monkeypatch):
    """A server that refuses every request, and lists them."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append((self.command, self.path))
            self.send_error(400)

        do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = answer

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        for name in ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "COMET_URL_OVERRIDE"):
            monkeypatch.setenv(name, server.url)
        quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "*"}
        for name, value in (quiet | {"COMET_ERROR_TRACKING_ENABLE": "0", "WANDB_API_KEY": "0" * 40}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def log_to_wandb(url):
    import wandb

    with wandb.init(project="real", mode="online") as run:
        run.log({"loss": 1.0})
        return run.disabled


def log_to_mlflow(url):
    import mlflow

    mlflow.set_tracking_uri(url)
    mlflow.set_experiment("real")
    with mlflow.start_run() as run:
        mlflow.log_metric("loss", 1.0)
        mlflow.log_text("words", "notes.txt")
    (client := mlflow.MlflowClient(url, url)).create_registered_model("model")
    return client.get_run(run.info.run_id).data.metrics == {"loss": 1.0}


def log_to_comet_ml(url):
    import comet_ml

    experiments = [comet_ml.Experiment("key"), comet_ml.start("key", online=True, mode="create")]
    for experiment in experiments:
        experiment.log_metric("loss", 1.0)
    return all(experiment.disabled for experiment in experiments)


def log_to_neptune(url):
    import base64
    import json

    import neptune

    token = base64.b64encode(json.dumps({"api_address": url, "api_url": url, "api_key": "key"}).encode())
    with neptune.init_run(project="a/b", api_token=token.decode(), mode="sync") as run:
        run["loss"] = 1.0
        return run["loss"].fetch() == 1.0


@pytest.mark.parametrize("log", [log_to_wandb, log_to_mlflow, log_to_comet_ml, log_to_neptune])
def test_a_tracker_hears_nothing_though_the_script_names_it(listener, sandboxed, tmp_path, monkeypatch, log):
    if not importlib.util.find_spec(name := log.__name__.removeprefix("log_to_")):
        pytest.skip(f"needs {name}")
    monkeypatch.chdir(tmp_path)
    assert sandboxed(log, listener.url)
    assert (listener.requests, os.listdir()) == ([], [])


def test_the_hub_is_read_but_changed_only_with_write(listener, sandboxed):
    pytest.importorskip("huggingface_hub")

    def work():
        import huggingface_hub as hub
        import huggingface_hub.constants
        import huggingface_hub.utils

        hub.constants.HF_HUB_OFFLINE = False
        hub.utils.close_session() if hasattr(hub.utils, "close_session") else hub.utils.reset_sessions()
        api, errors = hub.HfApi(listener.url, token="made-up"), []
        for call in (api.model_info, api.create_repo, api.delete_repo):
            with pytest.raises(Exception) as caught:
                call("me/model")
            errors.append("sandbox: 'hf://repos/" in str(caught.value))
        return errors

    assert sandboxed(work) == [False, True, True]
    assert [method for method, _ in listener.requests] == ["GET"]
    assert sandboxed(work, write=["hf://"]) == [False] * 3
    assert [method for method, _ in listener.requests] == ["GET", "GET", "POST", "DELETE"]
