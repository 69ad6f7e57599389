import pytest

import replicasim as rs


@pytest.fixture
def ir():
    """An Ir of four replicas, whose main graph is current."""
    ir = rs.Ir(4)
    with ir.main_graph:
        yield ir
