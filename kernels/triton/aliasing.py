"""Whether two views of a step's buffers overlap. It asks for no address, so it answers for meta tensors."""

from torch import Tensor


def row_extent(x: Tensor) -> int:
    """How many elements lie from the first of a row to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape[1:], x.stride()[1:], strict=True))


def _same_rows(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and len(a) == len(b) and (len(a) == 1 or a.stride(0) == b.stride(0))


def same(a: Tensor, b: Tensor) -> bool:
    """Whether they are the same elements in the same order, however each divides a row."""
    if a.untyped_storage() is not b.untyped_storage() or a.storage_offset() != b.storage_offset():
        return False
    dense = row_extent(a) == row_extent(b) == a.shape[1:].numel() == b.shape[1:].numel()
    return _same_rows(a, b) and (dense or (a.shape, a.stride()[1:]) == (b.shape, b.stride()[1:]))


def apart(a: Tensor, b: Tensor) -> bool:
    """Whether they surely share nothing: different buffers, or different columns of one."""
    if a.untyped_storage() is not b.untyped_storage():
        return True
    left, right = sorted((a, b), key=Tensor.storage_offset)
    gap = right.storage_offset() - left.storage_offset()
    return _same_rows(a, b) and row_extent(left) <= gap and (len(a) == 1 or gap + row_extent(right) <= a.stride(0))
