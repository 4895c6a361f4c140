"""A list with an item for each row is joined and cut item by item, and a list of fields never is."""

from types import SimpleNamespace

import pytest
import torch
from ranks import Cases, error_of, warnings_of

import onemesh as om
from onemesh._torch.patches import Patches
from onemesh.job.comm import wire

cases, own_rows = Cases(), Cases(exact=False)


def both(case):
    return cases(own_rows(case))


TARGETS = [
    {"boxes": torch.full((n % 4, 4), float(n)), "id": torch.tensor(n), "file": f"{n}"} for n in range(13)
]


def plain(targets):
    return [(one["boxes"].tolist(), one["id"].item(), one["file"]) for one in targets]


@both
def a_per_row_is_joined_without_fillers(run):
    found = []
    for targets in run.loader(TARGETS, 4, collate_fn=list):
        objects = om.PerRow(SimpleNamespace(id=one["id"] > 5) for one in targets)
        whole = run.gather({"targets": om.PerRow(targets), "objects": objects, "n": torch.ones(len(targets))})
        assert type(whole["targets"]) is om.PerRow
        assert [one.id.item() for one in whole["objects"]] == [one["id"] > 5 for one in whole["targets"]]
        assert len(whole["n"]) == run.batch.global_rows
        found += whole["targets"]
    assert plain(found) == plain(TARGETS)


@both
def with_no_batch_ranks_may_bring_any_number_of_items(run):
    found = run.gather(om.PerRow(torch.ones(2, dtype=torch.bfloat16) * run.rank for _ in range(run.rank)))
    assert [one.tolist() for one in found] == [[r, r] for r in range(run.world_size) for _ in range(r)]


@own_rows
def ranks_that_share_no_secret_send_items_as_plain_data(run):
    with Patches() as patches:
        patches.set(wire, _key=None)
        found = run.gather(om.PerRow([SimpleNamespace(boxes=torch.ones(run.rank, 4))]))
        assert [len(one.boxes) for one in found] == [0, 1, 2]
        assert "ONEMESH_SECRET" in error_of(lambda: run.gather(om.PerRow([print])))


@both
def a_per_row_is_differentiable(run):
    model = run.model(torch.nn.Linear(1, 1, bias=False))
    for rows in run.loader([torch.ones(n + 1, 1) for n in range(7)], 5, collate_fn=list):
        model.zero_grad()
        whole = run.gather(om.PerRow(model(x) for x in rows))
        run.backward(sum(place * y.sum() for place, y in enumerate(whole)))
        assert model.weight.grad.item() == pytest.approx(sum(place * len(y) for place, y in enumerate(whole)))


@both
def split_and_microbatches_cut_a_per_row(run):
    images = om.PerRow(torch.full((6, 2), n) for n in range(6))
    mine = run.split({"images": images, "classes": torch.tensor(3)})
    parts = [part["images"] for part in run.microbatches(mine, 1)]
    count = 6 // run.world_size
    assert [(type(part), len(part)) for part in parts] == [(om.PerRow, run.batch.rows // count)] * count
    assert torch.equal(torch.stack(run.gather(mine["images"])), torch.stack(images))
    assert "PerRow batch[1] has 2" in error_of(
        lambda: list(run.microbatches((images, om.PerRow([1, 2]), None), 1))
    )


@cases
def lists_from_a_collate_function_are_known_whatever_their_sizes(run):
    for rows in (1, 2, 3) if run.world_size > 1 else (1,):  # a square of samples could be fields
        total = rows * run.world_size
        samples = [(torch.full((rows, 2), n), {"boxes": torch.full((rows, 4), n)}) for n in range(total)]
        for whole_batch in (False, True):
            loader = run.loader(
                samples, total, collate_fn=lambda s: tuple(zip(*s, strict=True)), whole_batch=whole_batch
            )
            for batch in loader:
                sizes = [len(part[0]) for part in run.microbatches(batch, 1)]
                assert sizes == [len(batch[0]) // rows] * rows
                images, targets = run.gather(batch)
                assert [x.tolist() for x in images] == [x.tolist() for x, _ in samples]
                assert [t["boxes"].tolist() for t in targets] == [t["boxes"].tolist() for _, t in samples]


@both
def a_models_detections_are_not_merged(run):
    for size in (3, 6, 7):
        found = []
        for targets in run.loader(TARGETS, size, collate_fn=list):
            detected = [{"boxes": torch.ones(one["id"] + 5, 4)} for one in targets]
            found += [len(one["boxes"]) - 5 for one in run.gather(detected)]
        assert found == list(range(13))


@both
def fields_that_are_as_many_as_the_rows_stay_fields(run):
    for x in run.loader(torch.arange(2.0 * run.world_size), 2 * run.world_size):
        for fields in ([x, -x], (x.repeat_interleave(3), x.repeat_interleave(3)), (x.sum(), x)):
            found = run.gather(fields)
            assert (len(found), len(found[1])) == (2, len(fields[1]) * run.batch.global_rows // len(x))


@both
def fields_that_were_as_many_for_other_rows_stay_fields(run):
    for x in run.loader(torch.ones(7 * run.world_size), 4 * run.world_size):
        assert len(run.gather([x.repeat(2)] * 3)) == 3


@own_rows
def a_doubtful_list_is_warned_of(run):
    found, several = [], run.world_size > 1
    for x in run.loader(torch.arange(2 * run.world_size), 2 * run.world_size):
        masks, boxes = [torch.ones(n + 3) for n in x], [{"boxes": torch.ones(2, 4)} for _ in x]
        said = warnings_of(lambda masks=masks: found.extend(run.gather(masks)))
        said += warnings_of(lambda boxes=boxes: run.gather(boxes))
        assert ["om.PerRow" in text for text in run.gather(said)] == [True, True] * several
    assert [len(mask) - 3 for mask in found] == list(range(2 * run.world_size))
    kept = [one for targets in run.loader(TARGETS[:12], 6, collate_fn=list) for one in targets]
    said = warnings_of(lambda: found.append(run.gather(kept)))
    assert (len(found[-1]), len(run.gather(said))) == (12, several)
    for images in run.loader([torch.ones(3, n + 1) for n in range(9)], 9, collate_fn=list):
        assert len(run.gather(warnings_of(lambda images=images: run.gather(images)))) == 1
        assert len(run.gather(om.PerRow(images))) == 9
    if several:
        assert "om.PerRow" in error_of(lambda: run.gather([torch.ones(1)] * (run.rank + 1)))


@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_on_ranks(case, n):
    assert cases.results(case, n) == [None] * n


@own_rows.each()
def test_on_each_ranks_own_rows(case):
    assert own_rows.results(case, 3) == [None] * 3
