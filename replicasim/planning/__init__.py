"""Finding the fastest way to train that fits. docs/planning.md is the manual."""

from replicasim.planning._ranking import Ranking, Trial
from replicasim.planning._search import search
from replicasim.planning._sweep import sweep

__all__ = ["Ranking", "Trial", "search", "sweep"]
