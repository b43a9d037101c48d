"""From logits to tokens."""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.ops.base import Op

__all__ = ["DrawTokens"]


@dataclass(eq=False)
class DrawTokens(Op):
    """N draws, each from one row of the logits and under its own settings. All arithmetic is float32.

    1. An adjusted token's score is its logit plus the bias. The penalty divides that if it is positive, and
       multiplies it otherwise. The cost is then taken off. A token that the mask leaves out scores -inf.
    2. If a score is NaN, or the highest is infinite, the token is NONE. At temperature 0 it is the first highest.
    3. A token weighs exp((score - highest) / temperature). Three cuts then give some a weight of 0, in this order.
       `top_k` keeps the k highest scores. `top_p` keeps the fewest highest that have that share of the weight.
       Both keep every token that ties with one that they keep. `min_p` keeps those that weigh at least that much.
    4. The token is the first whose weight takes the running sum past `uniform` times the whole.
    """

    logits: Tensor  # [rows, vocabulary]
    logit_rows: Tensor  # [N]
    settings: Tensor  # [N, 4]: temperature, top_p, min_p, and a uniform number from [0, 1)
    top_k: Tensor  # [N]; 0 keeps all
    starts: Tensor  # [N + 1]: each draw's first adjustment
    adjusted: Tensor  # [adjustments]: tokens, each once at most in a draw
    adjustments: Tensor  # [adjustments, 3]: bias, penalty and cost
    mask_of: Tensor  # [N]; NONE allows every token
    masks: Tensor  # [masks, ceil(vocabulary / 32)]: a bit for each token, the lowest first
    out: Tensor  # [N]

    def __post_init__(self) -> None:
        draws = len(self.out)
        rows, vocabulary = self.logits.shape
        self._expect(self.logits, rows, vocabulary)
        for tensor in (self.logit_rows, self.top_k, self.mask_of, self.out):
            self._expect(tensor, draws)
        self._expect(self.settings, draws, 4)
        self._expect(self.starts, draws + 1)
        self._expect(self.adjustments, len(self.adjusted), 3)
        self._expect(self.masks, len(self.masks), -(-vocabulary // 32))
