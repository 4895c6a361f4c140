"""The rules of diagnosis, on made-up statuses and a made-up clock. They include what only GPUs would show."""

import json

import pytest

from onemesh.job.monitor.diagnosis import Diagnosis
from onemesh.job.monitor.failure import from_exception
from onemesh.job.monitor.status import ASLEEP, CALL, COLLECTIVE, TORCH, Failure, LoggedCall, Status, encode


def rank(number, *kinds, inside=CALL, members="", **fields):
    """A rank that has made these calls, and waits in the last if it is inside a call."""
    calls = [LoggedCall(members, n, kind, f"train.py:{n}") for n, kind in enumerate(kinds, 1)]
    waiting = calls[-1] if inside == CALL else None
    counts = {members: len(calls)}
    return Status(number, calls=calls, counts=counts, waiting=waiting, inside=inside, stack=["x"], **fields)


def decide(statuses, seconds, working=()):
    """The verdict within that time, and when it came."""
    diagnosis = Diagnosis()
    for tenth in range(10 * seconds):
        for index in working:
            statuses[index].work += 1
        if verdict := diagnosis.review(statuses, tenth / 10):
            return verdict, tenth / 10
    return None, None


def test_ranks_in_the_same_call_from_different_lines_are_in_step():
    first, second = rank(0, "barrier"), rank(1, "barrier")
    second.calls = [second.calls[0]._replace(where="other.py:1")]
    assert decide([first, second], 60) == (None, None)


def test_a_gpu_rank_that_ran_ahead_is_reported_at_the_first_call_that_differs():
    ahead = rank(0, "backward", "sum", "backward", "backward", inside=TORCH)
    verdict, at = decide([ahead, rank(1, "backward", "backward", inside=TORCH)], 5)
    assert "rank 0: sum at train.py:2\n  rank 1: backward at train.py:2" in verdict.report
    assert at < 2


def test_a_gpu_rank_whose_peer_has_ended_is_reported_without_a_lost_connection():
    gone = rank(1, "backward", inside="", ended=True, exited=True)
    verdict, at = decide([rank(0, "backward", "backward", inside=TORCH), gone], 5)
    assert verdict.report.startswith("onemesh: rank 1 ended while others wait")
    assert at < 2


def test_a_rank_may_end_while_others_finish_calls_of_their_own():
    pair = [rank(number, "sum", members="0,1") for number in (0, 1)]
    assert decide([*pair, rank(2, inside="", ended=True, exited=True)], 60) == (None, None)


def test_ranks_that_wait_for_each_other_in_different_groups_are_reported_at_once():
    statuses = [
        rank(0, "sum", members="0,1"),
        rank(1, "gather", members="1,2"),
        rank(2, "send", members="0,2"),
    ]
    verdict, at = decide(statuses, 5)
    assert verdict.hang
    assert at < 2


def test_a_chain_of_waits_that_ends_at_a_working_rank_is_no_hang():
    statuses = [rank(0, "sum", members="0,1"), rank(1, "gather", members="1,2"), rank(2, inside="")]
    assert decide(statuses, 700, working=[2]) == (None, None)


@pytest.mark.parametrize(("kind", "limit"), [("barrier", 5), ("main_first", 50)])
def test_an_idle_rank_is_awaited_for_the_timeout_and_longer_under_main_first(kind, limit):
    verdict, at = decide([rank(0, inside="", timeout=5), rank(1, kind, timeout=5)], 60)
    assert verdict.hang
    assert at == pytest.approx(limit, abs=0.2)


def test_the_end_of_one_rank_is_work_even_if_anothers_last_status_is_older():
    diagnosis, statuses = Diagnosis(), [rank(0, inside=COLLECTIVE, timeout=2), rank(1, inside="", timeout=2)]
    for second in range(9):
        statuses[1].work += 1
        statuses[1].ended = second == 8
        assert diagnosis.review(statuses, second) is None


def test_many_distinct_failures_stay_short():
    statuses = [
        Status(n, failure=Failure(f"KeyError: {'x' * n}", n, "a.py:1", ["  trace"])) for n in range(9)
    ]
    report = decide(statuses, 1)[0].report
    assert report.count("trace") == 1
    assert report.splitlines()[-1] == "onemesh: rank 8 failed at a.py:1: KeyError: xxxxxxxx"


def test_a_status_survives_json():
    status = rank(3, "sum", failure=Failure("boom", 1.5, trace=["a"]))
    assert Status.of(json.loads(encode(status))) == status


def test_a_chained_exception_shows_its_cause_first():
    try:
        try:
            int("x")
        except ValueError as error:
            raise KeyError("row 7") from error
    except KeyError as error:
        failure = from_exception(error)
    text = "\n".join([*failure.trace, failure.message])
    assert (
        text.index("ValueError: invalid literal")
        < text.index("That led to")
        < text.index("KeyError: 'row 7'")
    )


def test_a_scripts_own_lost_connection_is_not_taken_for_a_lost_peer():
    assert not from_exception(ConnectionResetError("Connection reset by peer")).lost_peer
    assert from_exception(
        RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    ).lost_peer


def test_a_rank_that_began_to_wait_a_little_later_is_listed_with_its_group():
    statuses, diagnosis = [rank(0, "backward"), rank(1, "barrier"), rank(2, "backward")], Diagnosis()
    for tenth in range(20):
        statuses[0].work += tenth < 4
        if verdict := diagnosis.review(statuses, tenth / 10):
            break
    assert "ranks 0, 2: backward at train.py:1" in verdict.report


@pytest.mark.parametrize("fields", [{}, {"ended": True}], ids=["in its script", "after it"])
def test_a_frozen_rank_ends_the_job_soon_after_the_others_unless_it_works(fields):
    statuses = [rank(0, inside="", ended=True, exited=True), rank(1, inside="", beat=1, frozen=99, **fields)]
    verdict, at = decide(statuses, 60)
    assert (verdict.rank, verdict.hang, at) == (1, True, pytest.approx(15, abs=0.2))
    assert decide(statuses, 60, working=[1]) == (None, None)


@pytest.mark.parametrize(
    ("first", "second", "told"),
    [
        ({"ended": True, "exited": True}, {}, 1),
        ({"ended": True, "exited": True}, {"state": ASLEEP}, 0),
        ({"frozen": 99}, {"frozen": 99}, 1),
        ({}, {}, 0),
    ],
)
def test_other_ranks_that_linger_are_named_once_and_get_the_timeout(first, second, told):
    statuses = [rank(number, inside="", beat=1, **fields) for number, fields in enumerate((first, second))]
    notices = []
    diagnosis = Diagnosis(notify=notices.append)
    for clock in range(60):
        assert diagnosis.review(statuses, clock) is None
    assert "".join(notices).count("did nothing for 15 s") == told


def test_ranks_that_froze_right_after_a_sleep_end_at_the_timeout():
    statuses = [rank(number, inside="", beat=1, state=ASLEEP, frozen=1, timeout=5) for number in (0, 1)]
    assert decide(statuses, 60)[1] == pytest.approx(5, abs=0.2)
