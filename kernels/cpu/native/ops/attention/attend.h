// Attention over the KV cache: dividing the work, and finishing the softmax.
#pragma once

#include <numeric>

#include "attention_decode.h"
#include "attention_prefill.h"
#include "expand_pages.h"

#ifdef SPECLOOM_BFLOAT16_TILES
#include "attention_bfloat16.h"
#endif

struct Attend : Attention {
  i64 work() const {
    i64 seen = 0;
    for (i64 row = 0; row < batch.rows; row++)
      seen += (chosen ? chosen.size[2] * block : visible(row, 0).size()) + 16;
    return seen * q.size[1] * (width_of(keys) + width_of(values)) / 8;
  }

  void run(ThreadPool& pool) const {
    const std::vector<Queries> tasks = divide(pool.threads);
    const i64 count = tasks.size();
    const i64 heads = q.size[1];
    const i64 record = width_of(values) + 2;  // floats in a stored Partial
    const i64 parts = parts_of_keys(count, pool.threads);
    float* partials = parts > 1 ? pool.shared_scratch(batch.rows * heads * parts * record) : nullptr;

    pool.parallel_for_dynamic(count * parts, [&](i64 task) {
      const i64 part = task % parts;
      attend(tasks[task / parts], part, parts, pool, [&](i64 row, i64 head, Partial result) {
        if (parts == 1) return finish(row, head, 1, [&](i64) { return result; });
        float* to = partials + ((row * heads + head) * parts + part) * record;
        to[0] = result.peak;
        to[1] = result.total;
        convert(to + 2, result.sums, width_of(values));
      });
    });
    if (parts == 1) return;
    pool.team_for(batch.rows * heads * parts * record).parallel_for(batch.rows * heads, [&](i64 task) {
      finish(task / heads, task % heads, parts, [&](i64 part) {
        const float* from = partials + (task * parts + part) * record;
        return Partial{from[0], from[1], from + 2};
      });
    });
  }

  // With few tasks, the keys of each are divided too, so that every thread gets about as much.
  static i64 parts_of_keys(i64 tasks, i64 threads) {
    if (tasks == 0 || tasks >= 2 * threads) return 1;
    return std::min(threads / std::gcd(tasks, threads), 2 * ceil_div(threads, tasks));
  }

#ifdef SPECLOOM_BFLOAT16_TILES
  template <class T>
  bool in_tiles() const {
    return kSuitsTiles<T> && (bfloat16_model || !kScaled<T>);
  }
#endif

  // In one task.
  i64 most_queries([[maybe_unused]] int threads) const {
    i64 most = kMostQueries;
#ifdef SPECLOOM_BFLOAT16_TILES
    const i64 even = round_up(ceil_div(batch.rows * q.size[1], 4 * threads), kStrip);
    with_entry_type(keys, [&](auto type) {
      if (in_tiles<decltype(type)>()) most = std::clamp<i64>(even, kMostQueries, kMostTiledQueries);
    });
#endif
    return most;
  }

  // A sequence's last rows see the most keys, so they go first.
  std::vector<Queries> divide(int threads) const {
    const i64 most = most_queries(threads);
    std::vector<Queries> tasks;
    for (i64 sequence = 0; sequence < batch.sequences; sequence++) {
      const Range rows = rows_of(batch, sequence);
      const i64 first = rows.begin * group();
      const i64 step = chosen || rows.size() * group() < kStrip ? group() : most;
      for (i64 kv_head = 0; kv_head < heads_of(keys); kv_head++)
        for (i64 end = rows.end * group(); end > first; end -= step)
          add_tasks(tasks, {sequence, kv_head, {std::max(first, end - step), end}}, most);
    }
    return tasks;
  }

  // One row may have more heads than a task takes. They are then divided evenly, in whole strips.
  static void add_tasks(std::vector<Queries>& tasks, Queries queries, i64 most) {
    const Range all = queries.numbers;
    const i64 size = round_up(ceil_div(all.size(), ceil_div(all.size(), most)), kStrip);
    for (i64 first = all.begin; first < all.end; first += size)
      tasks.push_back({queries.sequence, queries.kv_head, {first, std::min(all.end, first + size)}});
  }

  template <class Deliver>
  void attend(Queries queries, i64 part, i64 parts, ThreadPool& pool, Deliver deliver) const {
    const i64 first_row = row_of(queries.numbers.begin);
    const i64 last_row = row_of(queries.numbers.end - 1);
    const i64 count = queries.numbers.size();
    const Range all{visible(first_row, queries.kv_head).begin, visible(last_row, queries.kv_head).end};
    const Range seen{all.begin + all.size() * part / parts, all.begin + all.size() * (part + 1) / parts};
    const auto drive = [&](auto* kind) {
      using Kernel = std::remove_pointer_t<decltype(kind)>;
      Kernel kernel(*this, queries, pool.own_scratch(Kernel::scratch_size(*this, count)));
      for (i64 key = seen.begin; key < seen.end; key += Kernel::kBlock)
        kernel.add_block({key, std::min(seen.end, key + Kernel::kBlock)}, seen.end);
      for (i64 i = 0, query = queries.numbers.begin; i < count; i++, query++)
        deliver(row_of(query), head_of(query, queries.kv_head), kernel.result(i));
    };
    with_entry_type(keys, [&](auto type) {
      using T = decltype(type);
      if (first_row == last_row && count < kStrip) return drive(static_cast<DecodeAttention<T>*>(nullptr));
#ifdef SPECLOOM_BFLOAT16_TILES
      if constexpr (kSuitsTiles<T>)
        if (in_tiles<T>()) return drive(static_cast<TiledAttention<T>*>(nullptr));
#endif
      drive(static_cast<PrefillAttention<T>*>(nullptr));
    });
  }

  // Merges the partial softmaxes `part(i)` of one query, and writes its output.
  template <class Part>
  void finish(i64 row, i64 head, i64 parts, Part part) const {
    const float sink = row_sinks ? row_sinks.at(row)[head] : sinks ? sinks[head] : -kInfinity;
    float peak = sink;
    float* to = out.at(row, head);
    for (i64 i = 0; i < parts; i++) peak = std::max(peak, part(i).peak);
    float total = std::exp(sink - peak);
    for (i64 i = 0; i < parts; i++) total += part(i).total * std::exp(part(i).peak - peak);
    for (i64 i = 0; i < parts; i++) {
      const float weight = std::exp(part(i).peak - peak) / total;
      const float* sums = part(i).sums;
      for_vectors(width_of(values), [&](i64 c, auto lanes) INLINED {
        store(to + c, load(sums + c, lanes) * weight + (i ? load(to + c, lanes) : Vec{}), lanes);
      });
    }
  }
};
