"""The ops of PopXL. Each adds a node to the current graph and returns its result."""

# ruff: noqa: F403
from replicasim.ops import _operators as _operators
from replicasim.ops import collectives as collectives
from replicasim.ops import utils as utils
from replicasim.ops import var_updates as var_updates
from replicasim.ops._activations import *
from replicasim.ops._arithmetic import *
from replicasim.ops._custom import *
from replicasim.ops._dynamic import *
from replicasim.ops._float8 import *
from replicasim.ops._gather import *
from replicasim.ops._host import *
from replicasim.ops._logic import *
from replicasim.ops._matmul import *
from replicasim.ops._norms import *
from replicasim.ops._pooling import *
from replicasim.ops._random import *
from replicasim.ops._reductions import *
from replicasim.ops._remote import *
from replicasim.ops._repeat import *
from replicasim.ops._resampling import *
from replicasim.ops._roi_align import *
from replicasim.ops._row_reductions import *
from replicasim.ops._scaled import *
from replicasim.ops._scatter import *
from replicasim.ops._shape import *
from replicasim.ops._slicing import *
from replicasim.ops._softmax import *
from replicasim.ops._sorting import *
from replicasim.ops._unary import *
from replicasim.ops._utility import *
from replicasim.ops.call import *
from replicasim.ops.conditional import *
from replicasim.ops.conv import *
from replicasim.ops.negative_log_likelihood import *
