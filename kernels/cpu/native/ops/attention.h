// What the decode and prefill attention kernels have in common. Both take the keys a block at a time and keep
// an online softmax, so their memory does not depend on the context.
#pragma once

#include "../simd/elementary.h"
#include "kv_cache.h"

constexpr int kKeyBlock = 48;  // whole tiles and whole vectors on every instruction set
constexpr float kLowest = std::numeric_limits<float>::lowest();  // finite, since -inf - -inf is NaN

// Queries of one sequence that read one key head. Query i is in row i / group, and is
// number i % group among the query heads of that key head.
struct Queries {
  i64 sequence;
  i64 kv_head;
  Range numbers;
};

// A softmax over some of a query's keys, not yet normalised.
struct Partial {
  float peak;         // the highest score
  float total;        // the sum of exp(score - peak)
  const float* sums;  // [value_width]: the values, weighted by those terms
};

// `window`, `chunk` and `soft_cap` are 0 where there is none.
struct Attention : AttendFields {
  // Query heads for each key head.
  i64 group() const { return q.size[1] / heads_of(keys); }
  i64 row_of(i64 query) const { return query / group(); }
  i64 head_of(i64 query, i64 kv_head) const { return kv_head * group() + query % group(); }

  Range visible(i64 row) const {
    const i64 position = checked("position", batch.positions[row], 0, table.size[1] * kPageSize);
    const i64 oldest = window ? std::max<i64>(0, position - window + 1) : 0;
    return {chunk ? std::max(oldest, position / chunk * chunk) : oldest, position + 1};
  }

  // Scores from dot products, for keys that are `behind` their queries by so many positions.
  INLINE Vec score(Vec products, Vec slope, Ints behind) const {
    Vec scores = products * float(scale);
    if (soft_cap) scores = float(soft_cap) * tanh(scores / float(soft_cap));
    return slopes ? scores - slope * __builtin_convertvector(behind, Vec) : scores;
  }
};
