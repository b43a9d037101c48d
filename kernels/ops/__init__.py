"""The operations, as data. Blocks emit them into a tracer; a backend lowers each to a launch.

Every tensor is a view of a fixed buffer whose last axis is contiguous; the other axes may have any
stride, so column slices of a fused projection are read in place. `T` is the rows of the batch.
Activations are float32 on a CPU and of the model's type on a GPU. Small weights, recurrent state,
angles and routing weights are always float32, indices int32, and the KV cache's pages of the model's type.
Building an operation checks its shapes, so a backend never sees ones that disagree.
"""

# ruff: noqa: F403
from specloom.kernels.ops.attention import *
from specloom.kernels.ops.base import *
from specloom.kernels.ops.compressed import *
from specloom.kernels.ops.custom import *
from specloom.kernels.ops.experts import *
from specloom.kernels.ops.linear import *
from specloom.kernels.ops.ngram import *
from specloom.kernels.ops.pointwise import *
from specloom.kernels.ops.recurrent import *
from specloom.kernels.ops.sampling import *
from specloom.kernels.ops.sparse import *
from specloom.kernels.ops.streams import *
