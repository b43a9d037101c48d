"""Synthesizing a spec, for `specloom new`: start from the nearest specs, and edit until the fuzzer passes one.

A *candidate* is the tree of a spec that is being edited. A *counterexample* is a config on which a candidate differs
from the reference. The search finds a counterexample, edits the candidate until it agrees, and repeats.
"""

SEARCH_SECONDS = 120  # of processor time
