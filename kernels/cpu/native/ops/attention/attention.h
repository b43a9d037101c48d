// What the decode and prefill attention kernels have in common. Both take the keys a block at a time and keep
// an online softmax, so their memory does not depend on the context.
#pragma once

#include "../../simd/elementary.h"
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

  // The keys that a row sees. They are numbered by position or, if they were chosen, from 0 in rising order.
  Range visible(i64 row, i64 kv_head) const {
    const i64 position = checked("position", batch.positions[row], 0, table.size[1] * kPageSize);
    if (chosen) {
      const std::int32_t* blocks = chosen_by(row, kv_head);
      const auto used = [](std::int32_t number) { return number != kNone; };
      const i64 count = std::partition_point(blocks, blocks + chosen.size[2], used) - blocks;
      checked("count of chosen blocks", count, 1, chosen.size[2] + 1);
      const i64 last = checked("chosen block", blocks[count - 1], 0, position / block + 1);
      return {0, (count - 1) * block + std::min(block, position + 1 - last * block)};
    }
    i64 first = window ? std::max<i64>(0, position - window + 1) : 0;
    i64 last = position;
    if (chunk) first = std::max(first, position / chunk * chunk);
    if (both_ways) {
      const i64 horizon = batch.horizons[row];
      last = std::max(last, (window ? std::min(horizon, position + window) : horizon) - 1);
    }
    if (spans) {
      first = std::max(first, checked("first key", spans.at(row)[0], 0, position + 1));
      last = std::max<i64>(last, spans.at(row)[1]);
    }
    return {first, checked("last key", last, 0, table.size[1] * kPageSize) + 1};
  }

  const std::int32_t* chosen_by(i64 row, i64 kv_head) const {
    return chosen.at(row, chosen.size[1] > 1 ? kv_head : 0);
  }

  // Of a key as `visible` numbers it. Queries with chosen keys are all in one row.
  INLINE i64 position_of(const Queries& queries, i64 key) const {
    if (!chosen) return key;
    const std::int32_t* blocks = chosen_by(row_of(queries.numbers.begin), queries.kv_head);
    return block == 1 ? blocks[key] : blocks[key / block] * block + key % block;
  }

  // Scores from dot products, for keys that are `behind` their queries by so many positions.
  INLINE Vec score(Vec products, Vec slope, Ints behind) const {
    Vec scores = products * float(scale);
    if (soft_cap) scores = float(soft_cap) * tanh(scores / float(soft_cap));
    return slopes ? scores - slope * __builtin_convertvector(behind, Vec) : scores;
  }

  // Each lane's entry of `distance_bias`. `row(lane)` is that of the lane's query.
  template <class Row>
  OUTLINED Vec biases(Ints behind, Row row) const {
    const Ints entry = behind + int(bias_ahead);
    float picked[kLanes];
    for (int lane = 0; lane < kLanes; lane++)
      picked[lane] = entry[lane] >= 0 && entry[lane] < distance_bias.size[2] ? row(lane)[entry[lane]] : 0;
    return load(picked);
  }
};
