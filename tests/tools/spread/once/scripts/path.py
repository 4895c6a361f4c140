"""Lets chance, clocks, input and other processes steer it."""

import atexit
import concurrent.futures
import ctypes
import datetime
import functools
import getpass
import multiprocessing
import os
import random
import secrets
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import torch
from tqdm import tqdm
from witness import PID, fails, note, see

note(random.random(), np.random.rand(), torch.rand(1), hash("text"), np.random.default_rng().random())
note(random.Random().random(), np.random.RandomState().rand(), torch.Generator().seed(), torch.seed())
random.seed()
np.random.seed()
note(random.random(), np.random.rand(), uuid.uuid4(), os.urandom(8), secrets.token_hex(), tempfile.mktemp())
see(len({uuid.uuid4() for _ in range(5)}), len({np.random.default_rng().random() for _ in range(5)}))
note(os.getpid(), time.time(), time.time_ns(), time.monotonic(), time.perf_counter(), time.process_time())
note(datetime.datetime.now(), datetime.datetime.now(datetime.timezone.utc), datetime.date.today())
note(time.strftime("%c"), time.localtime(), time.ctime(), datetime.datetime.today(), uuid.uuid1())
see(
    psutil.Process(os.getpid()).pid == PID, time.strftime("%Y", time.gmtime(0)), type(datetime.datetime.now())
)


@functools.cache
def stamp(row):
    """Which rows are in this cache depends on the rank."""
    return time.time(), os.path.exists("nothing"), uuid.uuid4()


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        stamp(row)
        if row == 5:
            print("a word on row 5")
        Path(f"row{row}").write_text(str(row))
        return torch.full((3,), float(row))


torch.manual_seed(0)
model = torch.nn.Linear(3, 1).double()
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for workers in (0, 1):
    for rows in torch.utils.data.DataLoader(Rows(), 6, num_workers=workers):
        model(rows.double()).square().mean().backward()
        optimizer.step()
stamp(0), stamp(5)
note(time.time(), uuid.uuid4())
threading.Thread(target=lambda: [time.time() for _ in range(PID % 7)]).start()

deadline, steps = time.monotonic() + 0.2, 0
with tqdm(file=open(os.devnull, "w"), mininterval=0.01) as bar:
    while time.monotonic() < deadline:
        output, steps = model(rows.double()), steps + 1
        if bar.update():
            note(output.tolist())
note(steps)
see(model.weight.detach().round(decimals=9))

see(
    input("first? "), sys.stdin.readline(), next(sys.stdin), sys.stdin.read(), fails(input), getpass.getuser()
)
os.write(1, b"past sys.stdout\n")
ctypes.CDLL(None).write(2, b"from C\n", 7)

sys.stdout.flush()
see(os.system("echo once >> children; echo from a child; exit 3"))
see(subprocess.check_output("echo again >> children; cat children", shell=True, text=True))
see(fails(subprocess.check_call, ["false"]), fails(subprocess.run, ["no-such-program"]))
with subprocess.Popen(["sort"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
    child.stdin.write("b\na\n")
    child.stdin.close()
    see(list(child.stdout), child.wait(), isinstance(child, subprocess.Popen))
with tempfile.TemporaryFile() as file:
    subprocess.run(["echo", "into a file"], stdout=file)
    file.seek(0)
    see(file.read())


def work(number):
    with open("worked", "a") as file:
        file.write("x")
    return 1 / number


with multiprocessing.Pool(2) as pool:
    see(pool.map(work, [1, 2]), sorted(pool.imap_unordered(work, [4, 5])), fails(pool.apply, work, [0]))
    note(pool.map(random.Random.random, (random.Random(random.random()) for _ in range(2))), random.random())
for kind in (concurrent.futures.ProcessPoolExecutor, concurrent.futures.ThreadPoolExecutor):
    with kind(3) as pool:
        futures = {pool.submit(time.sleep, (PID + number) % 3 / 50): number for number in range(3)}
        note([futures[each] for each in concurrent.futures.as_completed(futures)])
        see(len(concurrent.futures.wait(futures).done), list(pool.map(abs, [-1, -2])))

with sqlite3.connect("runs.db") as database:
    database.execute("create table runs (step primary key, loss)")
    database.executemany("insert into runs values (?, ?)", ((step, step / 2) for step in range(3)))
    see(fails(database.execute, "insert into runs values (0, 0)"))
database.row_factory = sqlite3.Row
see([row["loss"] for row in database.execute("select * from runs")])
database.close()


class Program:
    def __fspath__(self):
        """Rank 0 alone gets here, and so has an exit handler that the others lack."""
        atexit.register(os.makedirs, "at the exit", exist_ok=True)
        return "true"


subprocess.run([Program()])

signal.signal(signal.SIGUSR1, lambda number, frame: see("handled", number))
os.kill(os.getpid(), signal.SIGUSR1)
see("after the signal", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
