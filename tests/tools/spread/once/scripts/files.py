"""Makes, reads and removes files in the ways of training scripts. `see` keeps what each rank has seen."""

import csv
import fcntl
import glob
import gzip
import json
import logging
import logging.handlers
import os
import pickle
import shutil
import sys
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from witness import fails, room, see

os.mkdir("out")
see(fails(os.mkdir, "out"), fails(open, "missing/file", "w"), fails(open, "missing"), fails(open, "out"))
see(fails(os.rename, "missing", "other"), fails(os.listdir, "missing"))
see(fails(torch.save, 1, "missing/x.pt").startswith("RuntimeError: Parent directory"))
see(fails(Path("/dev/full").write_text, "x"), fails(np.save, "missing/a", [1]))
Path("out/deep/er").mkdir(parents=True)

weights = {"w": torch.arange(1 << 18).float(), "b": torch.ones(3)}
torch.save(weights, "out/draft.pt")
os.replace("out/draft.pt", "out/model.pt")
see(torch.load("out/model.pt")["w"].sum(), torch.load("out/model.pt", mmap=True)["b"])
with open("out/handle.pt", "wb") as file:
    torch.save(weights, file)
    see(file.tell(), file.name, file.mode)
    np.save(file, weights["w"].numpy())
    room(file)
    os.fsync(file.fileno())
safetensors.torch.save_file(weights, "out/model.safetensors")
see(safetensors.torch.load_file("out/model.safetensors")["w"].sum())
np.save("out/a.npy", weights["w"].numpy())
np.savez("out/b.npz", w=weights["w"].numpy())
np.savetxt("out/c.txt", np.eye(2))
np.arange(5).tofile("out/d.bin")
see(np.load("out/a.npy", mmap_mode="r")[7], np.load("out/b.npz")["w"][9], np.loadtxt("out/c.txt"))
with open("out/e.pkl", "wb") as file:
    pickle.dump(weights["w"].numpy(), file)

mapped = np.memmap("out/mapped.bin", np.int32, "w+", shape=(100,))
mapped[:] = np.arange(100)
mapped.flush()
mapped = np.memmap("out/mapped.bin", np.int32)
mapped += 1
mapped.flush()
see(mapped.sum(), np.fromfile("out/mapped.bin", np.int32).sum())

frame = pd.DataFrame({"step": [1, 2], "loss": [0.5, 0.25]})
frame.to_csv("out/frame.csv")
frame.to_csv("out/frame.csv", mode="a", header=False)
frame.to_parquet("out/frame.parquet")
see(pd.read_csv("out/frame.csv").loss.sum(), pd.read_parquet("out/frame.parquet").step.sum())

with open("out/log.csv", "w", newline="") as file:
    for step in range(3):
        csv.writer(file).writerow([step, "é"])
        file.flush()
        see(Path("out/log.csv").read_text(), os.path.getsize("out/log.csv"))
for step in range(3):
    with open("out/lines.jsonl", "a") as file:
        print(json.dumps({"step": step}), file=file)
        see(file.tell())
with open("out/lines.jsonl", "r+") as file:
    first = file.readline()
    file.seek(0)
    file.write(first.upper())
    file.seek(0)
    see(file.read())
with gzip.GzipFile("out/text.gz", "wb", mtime=0) as file:
    file.write(b"text" * 100)
see(len(gzip.open("out/text.gz").read()), fails(open, "out/text.gz", "x"))  # noqa: SIM115

handlers = [logging.FileHandler("out/train.log"), logging.StreamHandler(sys.stdout)]
handlers.append(logging.handlers.RotatingFileHandler("out/turning.log", maxBytes=20, backupCount=2))
logging.basicConfig(level=logging.INFO, handlers=handlers, format="%(message)s", force=True)
for step in range(9):
    logging.info("step %d", step)
see(Path("out/train.log").read_text())

with tempfile.TemporaryFile() as file:
    np.save(file, np.arange(4))
    file.seek(0)
    see(np.load(file))
with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
    torch.save(weights, file)
os.rename(file.name, "out/atomic.pt")
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "x").write_text("temporary")
    shutil.copy(Path(folder, "x"), "out/deep")
    with tarfile.open(f"{folder}/all.tar", "w") as archive:
        archive.add("out/deep", "deep")
    shutil.unpack_archive(f"{folder}/all.tar", "unpacked")
see(os.path.exists(folder), Path("unpacked/deep/x").read_text())
shutil.copytree("out/deep", "copy")
shutil.move("copy", "moved")
shutil.rmtree("moved/er")
os.symlink("model.pt", "out/latest.pt")
os.chmod("out/c.txt", 0o600)
see(
    os.readlink("out/latest.pt"),
    sorted(glob.glob("**/*", recursive=True)),
    sorted(map(str, Path().rglob("x"))),
)
see(sorted((entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir("out")))

with filelock.FileLock("out/lock"), open("out/counted", "a") as file:
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    see(fails(filelock.FileLock("out/lock").acquire, 0.05))
    file.write("once\n")


def save(name):
    torch.save(weights, f"{name}.draft")
    os.replace(f"{name}.draft", name)
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write(str(os.path.getsize(name)))
    assert int(Path(file.name).read_text())
    os.replace(file.name, f"{name}.size")
    return Path(f"{name}.size").read_text()


with ThreadPoolExecutor(2) as pool:
    see(list(pool.map(save, [f"out/thread{number}.pt" for number in range(3)])))
thread = threading.Thread(target=Path("out/thread.txt").write_text, args=["from a thread"])
thread.start()
thread.join()
see(Path("out/thread.txt").read_text())

os.chdir("out/deep")
Path("here").write_text("after chdir")
see(sorted(os.listdir()))
never_closed = open("last", "w")  # noqa: SIM115
never_closed.write("at the exit")
