"""One transformer, and the plans that spread it over replicas. docs/models.md is the manual."""

from replicasim.models._checkpoint import load_checkpoint, save_checkpoint
from replicasim.models._config import Config, RopeScaling
from replicasim.models._errors import ModelError, PlanError
from replicasim.models._hub import load_config, load_pretrained, save_pretrained
from replicasim.models._optimizer import AdamW
from replicasim.models._plan import Plan
from replicasim.models._prediction import Prediction
from replicasim.models._training import Training
from replicasim.models._weights import Model

__all__ = [
    "AdamW",
    "Config",
    "Model",
    "ModelError",
    "Plan",
    "PlanError",
    "Prediction",
    "RopeScaling",
    "Training",
    "load_checkpoint",
    "load_config",
    "load_pretrained",
    "save_checkpoint",
    "save_pretrained",
]
