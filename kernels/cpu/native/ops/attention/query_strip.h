// The online softmax of a strip of queries, one in each lane, as the prefill kernels keep it.
#pragma once

#include "../../simd/transpose.h"
#include "attention.h"

struct QueryStrip {
  float* sums;  // [value_width, kStrip]
  Range keys;   // those that any of its queries sees
  std::int32_t oldest[kStrip];
  std::int32_t positions[kStrip];  // of the last key that each sees
  std::int32_t origins[kStrip];    // each query's own position
  float slopes[kStrip];
  const float* biases[kStrip];
  float peaks[kStrip];
  float totals[kStrip];

  // Takes the queries from number `first`, and fills `q` with their vectors.
  void begin(const Attention& op, const Queries& queries, i64 first, const float* (&q)[kStrip]) {
    keys = op.visible(op.row_of(first), queries.kv_head);
    for (int lane = 0; lane < kStrip; lane++) {
      const i64 query = std::min(first + lane, queries.numbers.end - 1);  // spare lanes repeat the last
      const i64 row = op.row_of(query);
      const i64 head = op.head_of(query, queries.kv_head);
      q[lane] = op.q.at(row, head);
      const Range visible = op.visible(row, queries.kv_head);
      keys.end = visible.end;
      oldest[lane] = visible.begin;
      positions[lane] = visible.end - 1;
      origins[lane] = op.batch.positions[row];
      slopes[lane] = op.slopes ? op.slopes[head] : 0;
      biases[lane] = op.distance_bias.at_or_null(row, head);
      peaks[lane] = kLowest;
      totals[lane] = 0;
    }
  }

  // A function from one vector of queries' dot products with a key to their scores: -inf where it is hidden.
  INLINE auto scorer(const Attention& op, int lane) const {
    const Ints first = read<Ints>(oldest + lane);
    const Ints last = read<Ints>(positions + lane);
    const Ints origin = read<Ints>(origins + lane);
    const Vec slope = load(slopes + lane);
    const float* const* rows = op.distance_bias ? biases + lane : nullptr;
    return [=, &op](Vec products, int key) INLINED {
      Vec scores = op.score(products, slope, origin - key);
      if (rows) scores += op.biases(origin - key, [rows](int own) { return rows[own]; });
      return ((key - first) | (last - key)) < 0 ? splat(-kInfinity) : scores;
    };
  }

  // The lanes are asked for in order, and turned back into `rows`, [kLanes, width], a vector's worth at a
  // time.
  Partial result(i64 lane, i64 width, float* rows) const {
    if (lane % kLanes == 0) {
      for_vectors(width, [&](i64 i, auto lanes) INLINED {
        Bits square[kLanes];
        UNROLLED_FOR (int j = 0; j < kLanes; j++)
          square[j] = j < lanes ? read<Bits>(sums + (i + j) * kStrip + lane) : Bits{};
        transpose(square);
        UNROLLED_FOR (int j = 0; j < kLanes; j++) write(rows + j * width + i, square[j], lanes);
      });
    }
    return {peaks[lane], totals[lane], rows + lane % kLanes * width};
  }
};
