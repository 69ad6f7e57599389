import pytest

import replicasim as rs


@pytest.fixture
def ir():
    """A new Ir whose main graph is current."""
    with rs.Ir().main_graph as graph:
        yield graph.ir
