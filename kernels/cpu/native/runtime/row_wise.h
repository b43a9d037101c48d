// Operations in which each row depends on that row alone. Several in a row are fused into one loop, which
// spares barriers and keeps the row in cache.
//
// In place of `run`, such an operation has two methods:
//   touched()            the activations that it reads and writes
//   run_row(row, pool)
#pragma once

#include "thread_pool.h"

struct Touched {
  const Floats* written;  // null if it writes only to the KV cache
  const Floats* read[2];  // the first has a row for each of the operation's. The second may be null or absent

  i64 rows() const { return read[0]->size[0]; }
};

// Whether no row of one view overlaps a different row of the other.
inline bool rows_stay_apart(const Floats* a, const Floats* b) {
  if (!a || !b || !*a || !*b) return true;
  const auto first_row = [](const Floats& view) {
    i64 floats = 1;
    for (int axis = 1; axis < 4; axis++) floats += std::max<i64>(0, view.size[axis] - 1) * view.stride[axis];
    const i64 begin = reinterpret_cast<std::uintptr_t>(view.data) / sizeof(float);
    return Range{begin, begin + floats};
  };
  const Range one = first_row(*a);
  const Range other = first_row(*b);
  const i64 later_rows = a->size[0] - 1;
  if (one.end + later_rows * a->stride[0] <= other.begin) return true;
  if (other.end + later_rows * b->stride[0] <= one.begin) return true;
  const i64 both = std::max(one.end, other.end) - std::min(one.begin, other.begin);
  return a->stride[0] == b->stride[0] && both <= a->stride[0];
}

// Buffers are reused with other widths, so a later operation could overwrite rows that are not yet read.
inline bool can_fuse(const Touched& a, const Touched& b) {
  if (a.rows() != b.rows() || !rows_stay_apart(a.written, b.written)) return false;
  for (int i = 0; i < 2; i++)
    if (!rows_stay_apart(a.written, b.read[i]) || !rows_stay_apart(b.written, a.read[i])) return false;
  return true;
}
