"""What "the same as the reference" means. These are never widened to make a case pass."""

from torch import Tensor

FLOAT32_BOUND = 2e-4  # of the largest logit's size
HALF_BOUND = 1.5  # times the reference's own RMS error in that type
GRADIENT_BOUND = 1e-3  # of a gradient's largest entry
GRADIENT_FLOOR = 1e-3  # of the model's largest gradient: a smaller one is measured against that
ROUTER_TIE = 1e-5  # scores this near may be ordered either way by rounding


def largest_error(ours: Tensor, theirs: Tensor) -> float:
    """The largest difference, as a fraction of the reference's largest value. Infinite if they cannot be compared."""
    if ours.shape != theirs.shape:
        return float("inf")
    error = (ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30)
    return float(error) if error.isfinite() else float("inf")


def excess(error: float) -> str:
    """The message for a `largest_error` that is past the bound."""
    return f"logits differ by {error:.2g} of the largest, and the bound is {FLOAT32_BOUND:g}"


def rms_error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    error = (ours.double() - theirs.double()).square().mean().sqrt()
    return float(error) if error.isfinite() else float("inf")
