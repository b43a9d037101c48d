"""Hashed n-gram embeddings."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel
from specloom.kernels.triton.ngram import gating, hashing

KERNELS: dict[type[ops.Op], Kernel] = {
    ops.HashNgrams: Kernel(hashing.hash_ngrams, sample=hashing.sample),
    ops.MatchGate: Kernel(gating.match_gate, gating.declines),
}
