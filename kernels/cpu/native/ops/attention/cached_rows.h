// Reading keys and values where they lie in their pages.
#pragma once

#include "../../runtime/operands.h"
#include "../../simd/transpose.h"

constexpr int kPair = 2 * kLanes;  // elements of a row that are read together, as two vectors

// Calls body(i, count) for each pair of vectors of [0, n). `count` is a constant for all but a partial last one.
template <class Body>
INLINE void for_pairs(i64 n, Body body) {
  i64 i = 0;
  for (; i + kPair <= n; i += kPair) body(i, Int<kPair>());
  if (i < n) body(i, int(n - i));
}

// Widening bfloat16 takes half the instructions if one vector gets the even elements, and the other the odd ones.
template <class T>
constexpr bool kUnzipped = std::is_same_v<T, BFloat16>;

// Vector 0 or 1 of a pair. Elements past the count read as zero.
template <class T>
INLINE Vec load_half(const T* from, int half, int count) {
  if constexpr (kUnzipped<T>) {
    Bits both{};
    std::memcpy(&both, from, count * sizeof(T));
    return Vec(half ? both & 0xffff0000 : both << 16);
  } else {
    return half * kLanes < count ? load(from + half * kLanes, std::min(count - half * kLanes, kLanes)) : Vec{};
  }
}

// Pages are scattered, so hardware prefetch cannot follow them. This prefetches rows in step with other work.
// It takes a row of each page in turn, since memory delivers most to several streams at once.
template <class T>
class RowsAhead {
 public:
  RowsAhead(const T* const* rows, i64 count, i64 width, i64 work_for_each)
      : rows_(rows), count_(count), bytes_(width * sizeof(T)), work_for_each_(work_for_each), left_(count) {}

  INLINE void after(i64 work) {
    for (work_ += work; work_ >= work_for_each_ && left_ > 0; work_ -= work_for_each_, left_--) {
      prefetch_bytes(rows_[next_], 0, bytes_);
      next_ = next_ + kPageSize < count_ ? next_ + kPageSize : next_ % kPageSize + 1;
    }
  }

 private:
  const T* const* const rows_;
  const i64 count_;
  const i64 bytes_;
  const i64 work_for_each_;
  i64 left_;
  i64 next_ = 0;
  i64 work_ = 0;
};
