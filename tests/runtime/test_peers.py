"""Ranks that decide on their calls as they go, and the faults in those calls."""

import sys

from replicasim._runtime.comm.calls import Call, Standstill, Wait, deadlocked, mismatch
from replicasim._support.source import Source
from tests.processes import execute, mpirun, write_script

LINE = Source("train.py", 1)


def waiting(channel, members, **made):
    made = {channel: 1} | made
    return Standstill(made, (Wait(Call("barrier", members, LINE), channel, made[channel]),), None)


def test_a_cycle_of_waits_is_a_deadlock_but_a_chain_to_a_busy_rank_is_not():
    chain = {0: waiting("a", (0, 1)), 1: waiting("b", (1, 2))}
    assert deadlocked(chain) == []
    assert deadlocked(chain | {2: waiting("c", (0, 2))}) == [0, 1, 2]
    assert deadlocked(chain | {2: Standstill({}, (), None)}) == [0, 1]


def test_a_wait_that_has_since_ended_is_no_deadlock():
    assert deadlocked({0: waiting("a", (0, 1)), 1: waiting("a", (0, 1), a=2)}) == []


def test_the_splits_of_an_all_to_all_must_fit():
    def calls(*splits):
        return {r: Call("all_to_all", (0, 1), LINE, splits=own) for r, own in enumerate(splits)}

    assert mismatch(calls(((1, 2), (1, 3)), ((3, 4), (2, 4)))) is None
    fault = mismatch(calls(((1, 2), (1, 3)), ((3, 4), (5, 4))))
    assert fault.startswith("rank 0 sends 2 elements to rank 1, which expects 5.")


def test_waiting_for_a_rank_that_has_exited_ends_the_job(tmp_path):
    script = """
        from replicasim._runtime.comm.calls import Call
        from replicasim._runtime.comm.peers import Peers
        from replicasim._support.source import own_line
        peers = Peers()
        peers.wait(peers.issue("all", Call("barrier", (0, 1, 2), own_line())))
        if peers.rank:
            peers.wait(peers.issue("all", Call("broadcast", (0, 1, 2), own_line())))
        peers.leave()
    """
    result = execute(*mpirun(3), sys.executable, write_script(tmp_path, script))
    assert result.returncode == 1
    assert "rank 0: exited, after model.py:5: barrier\n" in result.stderr
    assert "ranks 1-2: model.py:7: broadcast, waiting for rank 0\n" in result.stderr
