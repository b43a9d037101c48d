"""What the kernels share. They compute in float32 and round once, on the way out."""

import triton
import triton.language as tl

from specloom.kernels import batch
from specloom.kernels.triton.calls import interpreting

INTERPRETED = tl.constexpr(interpreting())
PAGE_SIZE = tl.constexpr(batch.PAGE_SIZE)
NONE = tl.constexpr(batch.NONE)

# The interpreter patches the whole language again at each call of a compiled function; a plain one is spared that.
inline = (lambda function: function) if interpreting() else triton.jit


@inline
def at(x, i):
    """The start of x[i], for a view of two axes. Offsets are 64-bit: a cache can pass 2**31 elements."""
    return x[0] + i.to(tl.int64) * x[1]


@inline
def at2(x, i, j):
    return x[0] + i.to(tl.int64) * x[1] + j.to(tl.int64) * x[2]


@inline
def at3(x, i, j, k):
    return x[0] + i.to(tl.int64) * x[1] + j.to(tl.int64) * x[2] + k.to(tl.int64) * x[3]


@inline
def narrow(x, dtype: tl.constexpr):
    """float32 to the nearest value of `dtype`. Left to itself, the interpreter truncates to bfloat16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@inline
def get(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@inline
def put(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@inline
def unless_none(slot, mask):
    """The slot is broadcast before it is compared: the interpreter would broadcast a boolean as an integer."""
    return mask & (tl.full(mask.shape, slot, tl.int32) != NONE)


@inline
def dot(a, b, total):
    """total + a @ b, where float32 stays float32. The interpreter cannot multiply bfloat16."""
    if a.dtype == tl.float32 or INTERPRETED:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@inline
def row_sums(x):
    """[rows, n] to [rows, 1], by adding neighbours in pairs.

    The order of `tl.sum` follows the tile's thread layout, which changes with the strides and
    with the count of rows. This order does not, so neither do the bits of the result.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@inline
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@inline
def tanh(x):
    square = x * x  # near zero the exponential form cancels, and the series takes over
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.06, series, 1 - 2 / (tl.exp(2 * x) + 1))


@inline
def softplus(x):
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-1 / 2 + small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@inline
def clamp(x, low, high):
    """Unlike `tl.clamp`, it lets NaN through."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@inline
def activated(x, FUNCTION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr):
    """LIMIT is None, or (bound, whether it comes after the function, silu's cap, y's cap), with 0 for none."""
    if LIMIT is not None and LIMIT[0] > 0 and not LIMIT[1]:
        x = tl.where(x > LIMIT[0], LIMIT[0], x)
    if LIMIT is not None and LIMIT[2] > 0:
        x = LIMIT[2] * tanh(x / LIMIT[2]) * sigmoid(SLOPE * x)
    elif FUNCTION == "silu":
        x = x * sigmoid(SLOPE * x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 = sigmoid(2u)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "sigmoid":
        x = sigmoid(x)
    elif FUNCTION == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(FUNCTION == "identity")
    if LIMIT is not None and LIMIT[0] > 0 and LIMIT[1]:
        x = tl.where(x > LIMIT[0], LIMIT[0], x)
    return x


@inline
def gated(x, y, offset, FUNCTION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr):
    if LIMIT is not None and LIMIT[3] > 0:
        y = LIMIT[3] * tanh(y / LIMIT[3])
    if LIMIT is not None and LIMIT[0] > 0:
        y = clamp(y, -LIMIT[0], LIMIT[0])
    return activated(x, FUNCTION, SLOPE, LIMIT) * (y + offset)


@inline
def first_tile(start, sequence, HEIGHT: tl.constexpr):
    """The number of a sequence's first tile, given its first row.

    Adding `sequence` leaves room for each earlier one to end in a partial tile. The numbers then follow from the
    starts alone, and the grid from the batch's shape, at the cost of a few tiles that hold no rows.
    """
    return start // HEIGHT + sequence


@inline
def find_tile(starts, sequences, tile, HEIGHT: tl.constexpr, ROWS_PER_TOKEN: tl.constexpr):
    """The sequence that a tile is in, its first and end tokens, and the tile's first row within it."""
    sequence = tl.full((), -1, tl.int32)
    for first in range(0, sequences, 64):
        each = first + tl.arange(0, 64)
        begins = first_tile(tl.load(starts + each, each < sequences, other=0) * ROWS_PER_TOKEN, each, HEIGHT)
        sequence += tl.sum(((each < sequences) & (begins <= tile)).to(tl.int32), 0)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    return sequence, start, end, (tile - first_tile(start * ROWS_PER_TOKEN, sequence, HEIGHT)) * HEIGHT


@inline
def next_save(save_slots, row, end):
    """The first row from `row` after which the state is to be saved, or `end`."""
    found = end
    while (row < end) & (found == end):
        each = row + tl.arange(0, 256)
        found = tl.min(tl.where(tl.load(save_slots + each, each < end, other=NONE) != NONE, each, end), 0)
        row += 256
    return found
