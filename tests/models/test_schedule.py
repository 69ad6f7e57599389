"""The pipeline's schedule as data, played with blocking transfers."""

import pytest

from replicasim.models import Plan
from replicasim.models._schedule import Exchange, Loop, Schedule

PLANS = [
    Plan(pp=pp, virtual_stages=chunks, global_batch=micro_batches)
    for pp in (1, 2, 3, 4, 7)
    for chunks in (1, 2, 3)[: 1 if pp == 1 else 3]
    for micro_batches in ([1, 2, 9] if chunks == 1 else [pp, 2 * pp, 5 * pp])
]


def unrolled(actions):
    for action in actions:
        yield from [*unrolled(action.body)] * action.count if isinstance(action, Loop) else [action]


class Player:
    """A stage whose wires hold (micro-batch, the depth of the chunk that made the value)."""

    def __init__(self, plan, stage):
        schedule = Schedule(plan, stage)
        self.plan, self.stage, self.time = plan, stage, 0
        self.actions = list(unrolled(schedule.actions))[::-1]
        self.tables = {forward: iter(table) for forward, table in schedule.tables.items()}
        self.stash, self.arrived, self.made, self.finished = {}, {}, {}, []

    def run_passes(self):
        while self.actions and not isinstance(self.actions[-1], Exchange):
            action = self.actions.pop()
            forward, depth = action.forward, action.chunk * self.plan.pp + self.stage
            batch, slot = next(self.tables[forward])
            if depth or not forward:
                assert self.arrived.pop(forward) == (batch, depth + (-1 if forward else 1))
            self.time += 1 if forward else 2
            if depth == self.plan.pp * self.plan.virtual_stages - 1:
                forward, self.time = False, self.time + 2
            elif forward:
                assert self.stash.setdefault(slot, (batch, depth)) == (batch, depth)
            else:
                assert self.stash.pop(slot) == (batch, depth)
            self.made[forward] = batch, depth
            self.finished += [batch] * (depth == 0 and not forward)


@pytest.mark.parametrize("plan", PLANS, ids=lambda p: f"{p.pp}x{p.virtual_stages}x{p.global_batch}")
def test_every_pass_gets_its_data_and_the_bubble_is_megatrons(plan):
    players = [Player(plan, stage) for stage in range(plan.pp)]
    while True:
        for player in players:
            player.run_passes()
        waits = [player.actions[-1] for player in players if player.actions]
        if not waits:
            break
        met = {exchange for exchange in waits if waits.count(exchange) == 2}
        assert met, "deadlock"
        for exchange in met:
            up, down = players[exchange.upstream], players[exchange.downstream]
            up.time = down.time = max(up.time, down.time)
            del up.actions[-1], down.actions[-1]
            if exchange.activation:
                down.arrived[True] = up.made.pop(True)
            if exchange.gradient:
                up.arrived[False] = down.made.pop(False)
    assert players[0].finished == list(range(plan.micro_batches))
    assert players[0].time == 3 * (plan.micro_batches * plan.virtual_stages + plan.pp - 1)


def test_only_the_micro_batches_in_flight_are_stashed():
    def in_flight(**plan):
        return [Schedule(Plan(pp=4, global_batch=32, **plan), s).in_flight for s in range(4)]

    # The model's last chunk needs no stash.
    assert in_flight() == [4, 3, 2, 0]
    assert in_flight(virtual_stages=2) == [11, 9, 7, 5]


@pytest.mark.parametrize("chunks", [1, 3])
def test_the_program_does_not_grow_with_the_micro_batches(chunks):
    def size(actions):
        return sum(size(a.body) if isinstance(a, Loop) else 1 for a in actions)

    plans = [Plan(pp=8, virtual_stages=chunks, global_batch=batch) for batch in (64, 512)]
    for stage in range(8):
        few, many = (size(Schedule(plan, stage).actions) for plan in plans)
        assert few == many
