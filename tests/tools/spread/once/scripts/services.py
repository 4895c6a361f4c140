"""Talks to the test's own server, whose address is the first argument."""

import random
import sys
import threading
import urllib.request

import huggingface_hub
import mlflow
import requests
import torch
from witness import fails, note, see

url = sys.argv[1]
see(requests.post(f"{url}/hook", json={"loss": 1}).json(), urllib.request.urlopen(f"{url}/page").read())
see(fails(urllib.request.urlopen, f"{url}/missing"))
thread = threading.Thread(target=lambda: note(requests.post(f"{url}/thread", data="x").json()))
thread.start()
thread.join()
torch.hub.download_url_to_file(f"{url}/weights", "weights.json", progress=False)
see(open("weights.json").read())  # noqa: SIM115

options = {"endpoint": url, "token": "made-up"}
see(open(huggingface_hub.hf_hub_download("me/model", "config.json", cache_dir="hub", **options)).read())  # noqa: SIM115
api = huggingface_hub.HfApi(**options)
api.delete_repo("me/model")
see(fails(lambda: api.delete_branch("me/missing", branch="b")).partition(":")[0])

mlflow.set_tracking_uri("file:mlruns")
with mlflow.start_run() as run:
    mlflow.log_metric("loss", 0.5)
note(run.info.run_id, run.info.run_name, random.random())
see([metric.value for metric in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")])
