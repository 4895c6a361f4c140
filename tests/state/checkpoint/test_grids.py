"""Grids, and the few files that a rank has to look at."""

import itertools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from state.checkpoint.support import Net, load, save, shard, world
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import onemesh as om
from onemesh.state.checkpoint import grids, version_2
from onemesh.state.checkpoint.grids import Grid, RankBlocks


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), max_size=3), st.data())
def test_the_ranks_blocks_give_the_grid_back_and_it_finds_what_overlaps(cuts, data):
    count = math.prod(map(len, cuts))
    grid = Grid(cuts, data.draw(st.lists(st.integers(0, 2), min_size=count, max_size=count)))
    blocks = [tuple(map(grid.cell, grid.by_rank.get(rank, ()))) for rank in range(3)]
    first, second = grids.assemble([grid.shape] * 2, [RankBlocks.of([mine, mine]) for mine in blocks])
    assert (first is second, first.cuts, first.ranks) == (True, cuts, grid.ranks)
    start = [data.draw(st.integers(0, length - 1)) for length in grid.shape]
    shape = [data.draw(st.integers(1, length - at)) for length, at in zip(grid.shape, start, strict=True)]
    numbers = torch.empty(grid.shape, dtype=torch.int64)
    for number in range(count):
        numbers[tuple(slice(at, at + n) for at, n in zip(*grid.cell(number), strict=True))] = number
    touched = numbers[tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))]
    assert grid.overlapping(start, shape) == touched.unique().tolist()
    short = tuple(itertools.chain(*blocks))[1:]
    assert list(grids.assemble([grid.shape], [RankBlocks.of([short])])) == [None]


def test_a_rank_reads_the_tables_of_its_own_file_and_of_rank_0s(tmp_path):
    def main():
        save(tmp_path, {"model": shard(Net(width=8))})
        asked, real = set(), version_2.CatalogV2.table
        version_2.CatalogV2.table = lambda catalog, rank: asked.add(rank) or real(catalog, rank)
        load(tmp_path, {"model": shard(Net(width=8))})
        others = asked - {0, world().rank}
        # On a part of a mesh, each piece has copies that the placements do not show.
        half = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))["inner"]
        save(tmp_path, {"w": distribute_tensor(torch.arange(5.0), half, [Shard(0)])})
        assert load(tmp_path, {"w": None})["w"].tolist() == [0, 1, 2, 3, 4]
        return others

    assert om.launch(main, 4) == [set()] * 4
