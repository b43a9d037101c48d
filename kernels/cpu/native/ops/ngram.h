// Hashed n-gram embeddings.
#pragma once

#include "../runtime/thread_pool.h"
#include "../simd/elementary.h"
#include "recurrent/slots.h"

struct HashNgrams : HashNgramsFields {
  i64 work() const { return 30 * rows.size[0] * rows.size[1] * rows.size[2]; }  // a division each

  void run(ThreadPool& pool) const {
    const i64 past = sizes.size[0];
    pool.parallel_for_dynamic(batch.sequences, [&](i64 sequence) {
      std::vector<i64> window(past + 1);  // the latest tokens, newest first
      const auto restore = [&](i64 slot) {
        for (i64 j = 0; j < past; j++)
          window[j] = boundary + (slot == kNone ? 0 : i64(state.at(slot)[past - 1 - j]));
      };
      const auto advance = [&](Range run) {
        for (i64 row = run.begin; row < run.end; row++) {
          std::copy_backward(window.begin(), window.end() - 1, window.end());
          window[0] = ids[row];
          hash_row(window.data(), row);
        }
      };
      const auto save = [&](i64 slot) {
        for (i64 j = 0; j < past; j++) state.at(slot)[past - 1 - j] = float(window[j] - boundary);
      };
      carry(batch, sequence, state.size[0], restore, advance, save);
    });
  }

  void hash_row(const i64* window, i64 row) const {
    std::uint64_t hash = term(window[0], 0);
    bool cut = false;
    for (i64 back = 1; back <= sizes.size[0]; back++) {
      cut = cut || window[back] == boundary;
      hash ^= term(cut ? boundary : window[back], back);
      for (i64 head = 0; head < sizes.size[1]; head++) {
        const i64 size = checked("count of buckets", sizes.at(back - 1)[head], 1, i64(1) << 31);
        const i64 rest = i64(hash) % size;
        rows.at(row, back - 1)[head] = (rest < 0 ? rest + size : rest) + offsets.at(back - 1)[head];
      }
    }
  }

  // Unsigned, since only those products may wrap.
  std::uint64_t term(i64 id, i64 back) const {
    const std::int32_t* halves = multipliers.at(back);
    return std::uint64_t(id) * (std::uint64_t(halves[1]) << 32 | std::uint32_t(halves[0]));
  }
};

struct MatchGate : MatchGateFields {
  i64 work() const { return q.size[0] * q.size[1] * q.size[2]; }

  void run(ThreadPool& pool) const {
    const i64 groups = q.size[1];
    const i64 width = q.size[2];
    pool.parallel_for(q.size[0] * groups, [&](i64 task) {
      const i64 row = task / groups;
      const float* query = q.at(row, task % groups);
      const float* key = k.at(row, task % groups);
      Vec sum{};
      for_vectors(width, [&](i64 i, auto lanes) INLINED {
        sum = multiply_add(load(query + i, lanes), load(key + i, lanes), sum);
      });
      const float match = lane_sum(sum) / std::sqrt(float(width));
      const float root = std::sqrt(std::max(std::abs(match), float(floor)));
      const Vec gate = sigmoid(splat(match == 0 ? 0 : std::copysign(root, match)));
      const float* value = v.at(row);
      float* to = out.at(row, task % groups);
      for_vectors(width,
                  [&](i64 i, auto lanes) INLINED { store(to + i, gate * load(value + i, lanes), lanes); });
    });
  }
};
