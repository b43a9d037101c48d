// Choosing the keys that a query sees.
#pragma once

#include "attention_prefill.h"

struct PoolPages : PoolPagesFields {
  i64 work() const { return out.size[0] * out.size[1] * block; }

  void run(ThreadPool& pool) const {
    const i64 width = out.size[1];
    pool.parallel_for(batch.rows, [&](i64 row) {
      const i64 sequence = checked("sequence", batch.sequence_of[row], 0, batch.sequences);
      const i64 position = checked("position", batch.positions[row], 0, table.size[1] * kPageSize);
      const i64 count = position % block + 1;
      float* keys = pool.own_scratch(2 * count * width);  // [count, width], as are the gates
      float* gates = keys + count * width;
      for (i64 j = 0; j < count; j++)
        read(sequence, position + 1 - count + j, keys + j * width, gates + j * width);
      for_vectors(width, [&](i64 i, auto lanes) {
        Vec peak = splat(kLowest);
        for (i64 j = 0; j < count; j++) peak = at_least(peak, load(gates + j * width + i, lanes));
        Vec sum{};
        Vec total{};
        for (i64 j = 0; j < count; j++) {
          const Vec term = exp(load(gates + j * width + i, lanes) - peak);
          add_product(sum, term, load(keys + j * width + i, lanes));
          total += term;
        }
        store(out.at(row) + i, sum / total, lanes);
      });
    });
  }

  void read(i64 sequence, i64 position, float* key, float* gate) const {
    const i64 width = out.size[1];
    with_entry_type(pages, [&](auto type) {
      entry_at<decltype(type)>(pages, table, sequence, 0, position).get(key, width);
      if (bias) entry_at<decltype(type)>(pages, table, sequence, 1, position).get(gate, width);
    });
    for (i64 i = 0; i < width; i++) gate[i] = bias ? gate[i] + bias.at(i)[position % block] : 0;
  }
};

// How many blocks the row at `position` may choose from.
inline i64 candidate_blocks(i64 position, i64 block, bool pooled, i64 most) {
  checked("position", position, 0, most * block);
  return pooled ? (position + 1) / block : position / block + 1;
}

// A lane is a key, so the sum over heads needs no reduction across lanes, however few the heads are.
struct ScorePages : ScorePagesFields {
  static constexpr i64 kMostRows = 32;   // in a task, which transposes its keys once for all of them
  static constexpr i64 kTaskKeys = 512;  // roughly, since a task takes whole blocks

  struct Task {
    Range rows;  // of one sequence
    Range blocks;
  };

  i64 work() const {
    i64 scored = 0;
    for (i64 row = 0; row < q.size[0]; row++) scored += candidates(row) * keys_in_block();
    return scored * q.size[1] * q.size[2] / 16;
  }

  void run(ThreadPool& pool) const {
    const std::vector<Task> tasks = divide();
    pool.parallel_for_dynamic(tasks.size(), [&](i64 task) {
      with_entry_type(keys, [&](auto type) { score<decltype(type)>(tasks[task], pool); });
    });
  }

  i64 candidates(i64 row) const { return candidate_blocks(positions[row], block, pooled, out.size[2]); }

  // Keys that are scored are numbered from 0: every one, or one for each pooled block.
  i64 keys_in_block() const { return pooled ? 1 : block; }
  i64 keys_seen(i64 row) const { return pooled ? candidates(row) : positions[row] + 1; }
  i64 position_of(i64 key) const { return pooled ? (key + 1) * block - 1 : key; }

  std::vector<Task> divide() const {
    const i64 step = ceil_div(kTaskKeys, keys_in_block());
    std::vector<Task> tasks;
    for (i64 first = 0, end = 0; first < q.size[0]; first = end) {
      const i64 last_allowed = std::min(q.size[0], first + kMostRows);
      i64 blocks = 0;
      for (; end < last_allowed && sequence_of[end] == sequence_of[first]; end++)
        blocks = std::max(blocks, candidates(end));
      for (i64 at = 0; at < blocks; at += step)
        tasks.push_back({{first, end}, {at, std::min(blocks, at + step)}});
    }
    return tasks;
  }

  template <class T>
  void score(Task task, ThreadPool& pool) const {
    const i64 sequence = checked("sequence", sequence_of[task.rows.begin], 0, table.size[0]);
    const i64 heads = q.size[1];
    const i64 width = q.size[2];
    i64 seen = 0;
    for (i64 row = task.rows.begin; row < task.rows.end; row++) seen = std::max(seen, keys_seen(row));
    const i64 end = std::min(seen, task.blocks.end * keys_in_block());
    float* strip = pool.own_scratch((width + heads) * kStrip);  // [width, kStrip]
    float* products = strip + width * kStrip;                   // [heads, kStrip]
    for (i64 first = task.blocks.begin * keys_in_block(); first < end; first += kStrip) {
      read_strip<T>(sequence, {first, end}, strip);
      for (i64 row = task.rows.begin; row < task.rows.end; row++) {
        const Range own{first, std::min({first + kStrip, end, keys_seen(row)})};
        if (own.size() <= 0) continue;
        multiply_strips(q.at(row), q.stride[1], Int<1>(), strip, width, nullptr, products, heads);
        for (i64 group = 0; group < out.size[1]; group++) add_heads(row, group, own, products);
      }
    }
  }

  // Transposes the first kStrip of `numbers`. Spare lanes repeat the last key. The next strip is prefetched.
  template <class T>
  OUTLINED void read_strip(i64 sequence, Range numbers, float* strip) const {
    const i64 width = q.size[2];
    const auto entry = [&](i64 offset) INLINED {
      const i64 key = std::min(numbers.begin + offset, numbers.end - 1);
      return entry_at<T>(keys, table, sequence, 0, position_of(key));
    };
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      const T* from[kLanes];
      Vec scales = splat(1);
      for (int j = 0; j < kLanes; j++) {
        const Entry<T> key = entry(lane + j);
        from[j] = key.data;
        if constexpr (kScaled<T>) scales[j] = *key.scale;
        prefetch_bytes(entry(kStrip + lane + j).data, 0, width * sizeof(T));
      }
      for_vectors(width, [&](i64 i, auto lanes) INLINED {
        Bits square[kLanes];
        UNROLLED_FOR (int j = 0; j < kLanes; j++) square[j] = Bits(load(from[j] + i, lanes));
        transpose(square);
        UNROLLED_FOR (int j = 0; j < kLanes; j++)
          if (j < lanes)
            store(strip + (i + j) * kStrip + lane, kScaled<T> ? Vec(square[j]) * scales : Vec(square[j]));
      });
    }
  }

  // Sums one group's products with the keys `own`, and writes the scores of their blocks.
  void add_heads(i64 row, i64 group, Range own, const float* products) const {
    const i64 size = q.size[1] / out.size[1];
    const Vec floor = splat(rectified ? 0 : -kInfinity);
    Vec sums[kTileVectors] = {};
    for (i64 head = group * size; head < (group + 1) * size; head++) {
      const Vec weight = splat(weights ? weights.at(row)[head] : 1);
      UNROLLED_FOR (int v = 0; v < kTileVectors; v++)
        add_product(sums[v], weight, at_least(load(products + head * kStrip + v * kLanes), floor));
    }
    float scores[kStrip];
    UNROLLED_FOR (int v = 0; v < kTileVectors; v++) store(scores + v * kLanes, sums[v]);
    float* to = out.at(row, group);
    if (keys_in_block() == 1) return convert(to + own.begin, scores, own.size());
    for (i64 key = own.begin, number = key / block; key < own.end; number++) {
      float best = key == number * block ? -kInfinity : to[number];
      for (const i64 end = std::min(own.end, (number + 1) * block); key < end; key++)
        best = std::max(best, scores[key - own.begin]);
      to[number] = best;
    }
  }
};

// Finds the lowest score that is chosen, 11 bits at a time, and then takes the blocks in order.
struct TopBlocks : TopBlocksFields {
  static constexpr int kDigitBits = 11;

  // A rank, and how many blocks of exactly that rank are chosen. All of a higher rank are.
  struct Threshold {
    std::uint32_t rank;
    i64 ties;
  };

  i64 work() const {
    i64 blocks = 0;
    for (i64 row = 0; row < out.size[0]; row++) blocks += candidates(row);
    return 8 * blocks * out.size[1];
  }

  void run(ThreadPool& pool) const {
    const i64 groups = out.size[1];
    pool.parallel_for(out.size[0] * groups, [&](i64 task) { choose(task / groups, task % groups, pool); });
  }

  i64 candidates(i64 row) const { return candidate_blocks(positions[row], block, pooled, scores.size[2]); }

  void choose(i64 row, i64 group, ThreadPool& pool) const {
    const i64 total = candidates(row);
    const i64 contested = total > count ? total - local : 0;  // the blocks after these are all chosen
    std::int32_t* to = out.at(row, group);
    i64 written = 0;
    if (contested && count > local) {
      auto* ranks = reinterpret_cast<std::uint32_t*>(pool.own_scratch(2 * contested));
      for_vectors(contested, [&](i64 i, auto lanes) INLINED {
        write(ranks + i, rank_of(load(scores.at(row, group) + i, lanes)), lanes);
      });
      Threshold lowest = threshold(ranks, contested, count - local, ranks + contested);
      for (i64 i = 0; written < count - local; i++) {
        to[written] = i;
        written += ranks[i] > lowest.rank || (ranks[i] == lowest.rank && lowest.ties-- > 0);
      }
    }
    for (i64 i = contested; i < total; i++) to[written++] = i;
    if (tail && (positions[row] + 1) % block) to[written++] = total;
    std::fill(to + written, to + out.size[2], kNone);
  }

  // Integers in the order of the scores. NaN counts as 0, and so does -0.
  static INLINE Bits rank_of(Vec x) {
    const Bits bits = Bits(magnitude(x) > 0.0f ? x : Vec{});
    return bits ^ (Bits(Ints(bits) >> 31) | 0x80000000);
  }

  static Threshold threshold(const std::uint32_t* ranks, i64 size, i64 wanted, std::uint32_t* kept) {
    constexpr std::uint32_t kDigits = 1 << kDigitBits;
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      std::int32_t counts[kDigits] = {};
      for (i64 i = 0; i < size; i++) counts[(ranks[i] >> shift) % kDigits]++;
      std::uint32_t digit = kDigits - 1;
      for (; counts[digit] < wanted; digit--) wanted -= counts[digit];
      i64 left = 0;
      for (i64 i = 0; i < size; i++) {
        const std::uint32_t rank = ranks[i];
        kept[left] = rank;
        left += (rank >> shift) % kDigits == digit;
      }
      ranks = kept;
      size = left;
    }
    return {ranks[0], wanted};
  }
};
