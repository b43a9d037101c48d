"""From logits to tokens."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel
from specloom.kernels.triton.sampling import draw_tokens, self_check

_OF_ANY_LENGTH = ("logit_rows", "settings", "top_k", "starts", "adjusted", "adjustments", "mask_of", "masks")

KERNELS: dict[type[ops.Op], Kernel] = {
    ops.DrawTokens: Kernel(draw_tokens.plan, per_token=_OF_ANY_LENGTH, sample=self_check.fields),
}
