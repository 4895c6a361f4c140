"""Batches are pinned off the training thread and copied on a side stream, on virtual and real GPUs."""

import contextlib
import threading

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

import onemesh as om

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu(1))])
def on_gpu(request):
    """Runs a function in a process of its own, since one that has used CUDA cannot fork ranks."""
    with om.testing.virtual_gpus(1) if request.param == "virtual" else contextlib.nullcontext():
        yield lambda function: om.launch(function, 1)[0]


class Images(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 6:
            raise KeyError("a bad image")
        return torch.arange(24.0).view(3, 2, 4) + index


class Streamed(data.IterableDataset):
    def __iter__(self):
        return map(Images().__getitem__, range(8))


def channels_last(images):
    return torch.stack(images).contiguous(memory_format=torch.channels_last)


class Watched(om.DeviceGPU):
    """Notes of each tensor that leaves the host: its first value, whether it is pinned, and the stream."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def tensor_to_device(self, tensor):
        if not tensor.is_cuda and tensor.numel():
            aside = torch.cuda.current_stream() != torch.cuda.default_stream()
            self.copies.append((tensor.flatten()[0].item(), tensor.is_pinned(), aside))
        return super().tensor_to_device(tensor)


class Graph:
    def __init__(self, rows):
        self.x, self.pinned_by = torch.stack(rows), None

    def pin_memory(self):
        self.pinned_by = threading.get_ident()
        return self

    def to(self, device):
        self.x = self.x.to(device)
        return self


def test_workers_batches_are_pinned_and_copied_a_step_early_in_their_format(on_gpu):
    def script():
        run = om.Run(device=(gpu := Watched()))
        for dataset, workers in [(Images(), 1), (Streamed(), 1), (Images(), 0)]:
            gpu.copies.clear()
            loader, copied = run.loader(dataset, 2, collate_fn=channels_last, num_workers=workers), []
            with pytest.raises(KeyError, match="a bad image"):
                for step, x in loader.steps(4):
                    assert x.is_cuda
                    assert x.is_contiguous(memory_format=torch.channels_last)
                    assert torch.equal(x.cpu(), torch.stack([Images()[2 * step], Images()[2 * step + 1]]))
                    assert loader.state_dict()["batch"] == step + 1
                    copied.append(len(gpu.copies))
            assert copied == ([2, 3, 3] if workers else [1, 2, 3])
            assert gpu.copies == [(first, bool(workers), True) for first in (0, 2, 4)]
        return run.split(channels_last([Images()[0]] * 2)).is_contiguous(memory_format=torch.channels_last)

    assert on_gpu(script)


def test_parts_objects_and_odd_tensors_arrive(on_gpu):
    def collate(rows):
        x = torch.stack(rows)
        return Graph(rows), pack_sequence(rows), x[:, :1].expand(-1, 3), x.t()

    def script():
        run = om.Run(device="cuda")
        for parts in run.loader(
            torch.arange(8.0).view(4, 2), 4, collate_fn=collate, num_workers=1, microbatch=2
        ):
            for _ in range(2):
                found = [(graph, *(t.tolist() for t in (graph.x, *rest))) for graph, _, *rest in parts]
                assert found[1][1:] == ([[4, 5], [6, 7]], [[4] * 3, [6] * 3], [[4, 6], [5, 7]])
                assert found[0][0].pinned_by not in (None, threading.get_ident())
            return [
                (graph.x.is_cuda, packed.data.is_cuda, packed.batch_sizes.is_cuda)
                for graph, packed, *_ in parts
            ]

    assert on_gpu(script) == [(True, True, False)] * 2


def test_the_step_waits_for_the_copy_and_holds_its_memory():
    def script():
        run, calls = om.Run(device="cuda"), []
        torch.cuda.Stream.wait_event = lambda stream, event: calls.append(("waits", stream))
        torch.Tensor.record_stream = lambda tensor, stream: calls.append((tensor.tolist(), stream))
        with torch.cuda.stream(own := torch.cuda.Stream()):
            return [calls == [("waits", own), ([0, 1], own)] for _ in run.loader(range(2), 2)]

    with om.testing.virtual_gpus(1):
        assert om.launch(script, 1) == [[True]]


def test_each_rank_copies_only_its_shard():
    def script():
        run = om.Run(device=(gpu := Watched()))
        samples = [torch.full((1024,), float(n)) for n in range(4)]
        for collate in None, lambda rows: [torch.stack(rows)], list:
            for batch in run.loader(samples, 4, collate_fn=collate, num_workers=1):
                x = torch.stack(list(batch)).view(4, -1)
                assert (x.device, x[:, 0].tolist()) == (run.device, [0, 1, 2, 3])
        return [first for first, _, aside in gpu.copies if aside]

    with om.testing.virtual_gpus(2):
        assert om.launch(script, 2) == [[0, 0, 0, 1], [2, 2, 2, 3]]


@pytest.mark.gpu(1)
def test_a_busy_gpu_reads_each_batch_intact():
    def script():
        run, rows = om.Run(device="cuda"), torch.arange(64.0)[:, None].expand(-1, 2**18)
        load, sums = torch.ones(4096, 4096, device="cuda"), []
        for x in run.loader(rows, 2, num_workers=2):
            load @ load  # the host runs ahead, and frees each batch before the GPU has read it
            sums.append(x.mean(1))
        return torch.cat(sums).tolist()

    assert om.launch(script, 1) == [list(range(64))]
