"""A read must never lose a write that reaches it."""

import random

import numpy as np

from replicasim._analysis.regions import Region
from replicasim._program.storage import Window


def elements(window):
    return {
        window.offset + int(np.dot(index, window.strides)) for index in np.ndindex(window.shape)
    }


def test_blocks_of_other_columns_are_apart():
    read = Window((4, 3), (10, 1), 2)
    assert not Region(read).remove(Window((4, 5), (10, 1), 5))
    assert Region(read).remove(Window((4, 5), (10, 1), 4))


def test_a_write_that_shares_an_element_is_always_found():
    rng = random.Random(0)

    def window():
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        strides = [rng.choice([-6, -1, 1, 2, 6, 12]) for _ in shape]
        return Window(tuple(shape), tuple(strides), rng.randint(54, 70))

    for read, written in ((window(), window()) for _ in range(3000)):
        assert Region(read).remove(written) or not elements(read) & elements(written)
