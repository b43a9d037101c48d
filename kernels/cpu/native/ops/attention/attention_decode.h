// Attention for the heads of one row, as in decoding. Lanes run along a head's width, and pages
// are read in place.
#pragma once

#include "attention.h"
#include "cached_rows.h"

template <class T>
class DecodeAttention {
 public:
  static constexpr i64 kBlock = kKeyBlock;

  static i64 scratch_size(const Attention& op, i64 queries) {
    return queries * (kKeyBlock + padded(op.keys) + padded(op.values) + 2);
  }

  DecodeAttention(const Attention& op, Queries queries, float* scratch)
      : op_(op),
        queries_(queries),
        count_(queries.numbers.size()),
        row_(op.row_of(queries.numbers.begin)),
        head_(op.head_of(queries.numbers.begin, queries.kv_head)),
        terms_(scratch),
        q_(terms_ + count_ * kKeyBlock),
        sums_(q_ + count_ * padded(op.keys)),
        peaks_(sums_ + count_ * padded(op.values)),
        totals_(peaks_ + count_) {
    std::fill_n(scratch, scratch_size(op, count_), 0.0f);
    std::fill_n(peaks_, count_, kLowest);
    for (i64 query = 0; query < count_; query++) copy_query(query);
  }

  // This block's values are prefetched while its keys are multiplied. The next block's keys, up to `end`, are
  // found and prefetched while the values are summed.
  void add_block(Range block, i64 end) {
    const i64 key_width = width_of(op_.keys);
    const i64 value_width = width_of(op_.values);
    if (!length_) {
      find(op_.keys, block, keys_, key_scales_);
      RowsAhead<T>(keys_, block.size(), key_width, 1).after(block.size());
    }
    length_ = block.size();
    find(op_.values, block, values_, value_scales_);
    RowsAhead<T> values(values_, length_, value_width, count_);
    in_bundles([&](i64 first, auto size) { multiply_keys<size()>(first, values); });
    for (i64 query = 0; query < count_; query++) update_softmax(query, block.begin);

    const Range next{block.end, std::min(block.end + kBlock, end)};
    find(op_.keys, next, keys_, key_scales_);
    RowsAhead<T> keys(keys_, next.size(), key_width, count_ * value_width);
    in_bundles([&](i64 first, auto size) {
      constexpr int kPairs = size() == 4 ? 1 : 2;
      i64 i = 0;
      for (; i + kPairs * kPair <= value_width; i += kPairs * kPair)
        add_values<size(), kPairs>(first, i, Int<kPair>(), keys);
      for_pairs(value_width - i, [&](i64 rest, auto count) { add_values<size(), 1>(first, i + rest, count, keys); });
    });
  }

  // Each may be asked for once.
  Partial result(i64 query) {
    float* sums = sums_ + query * padded(op_.values);
    for (i64 i = 0; kUnzipped<T> && i < padded(op_.values); i += kPair) {
      Vec first = load(sums + i);
      Vec second = load(sums + i + kLanes);
      zip(first, second, kEachLane);
      store(sums + i, first);
      store(sums + i + kLanes, second);
    }
    return {peaks_[query], totals_[query], sums};
  }

 private:
  static i64 padded(const KvPages& pages) { return round_up(width_of(pages), kPair); }

  void copy_query(i64 query) {
    const float* from = op_.q.at(row_, head_ + query);
    float* to = q_ + query * padded(op_.keys);
    for_pairs(width_of(op_.keys), [&](i64 i, auto count) INLINED {
      Vec first = load_half(from + i, 0, count);
      Vec second = load_half(from + i, 1, count);
      if (kUnzipped<T>) unzip(first, second, kEachLane);
      store(to + i, first);
      store(to + i + kLanes, second);
    });
  }

  // The table is read once for each page.
  INLINE void find(const KvPages& pages, Range keys, const T** found, float* scales) const {
    for (i64 at = keys.begin, j = 0; at < keys.end;) {
      const i64 position = op_.position_of(queries_, at);
      const Entry<T> first = entry_at<T>(pages, op_.table, queries_.sequence, queries_.kv_head, position);
      i64 count = std::min(keys.end - at, kPageSize - position % kPageSize);
      if (op_.chosen) count = std::min(count, op_.block - at % op_.block);
      for (i64 i = 0; i < count; i++) found[j + i] = first.data + i * pages.view.stride[2];
      if (kScaled<T>) std::copy_n(first.scale, count, scales + j);
      at += count;
      j += count;
    }
  }

  // Takes up to four queries at a time, so that they all use one load and conversion of each key or value.
  template <class Body>
  void in_bundles(Body body) {
    i64 first = 0;
    for (; first + 4 <= count_; first += 4) body(first, Int<4>());
    for (; first + 2 <= count_; first += 2) body(first, Int<2>());
    if (first < count_) body(first, Int<1>());
  }

  template <int Size>
  OUTLINED void multiply_keys(i64 first, RowsAhead<T>& ahead) {
    constexpr int kSums = std::max(kLanes, 8);  // enough to hide the latency of an addition
    constexpr int kKeys = kSums / Size;
    const i64 stride = padded(op_.keys);
    const float* q = q_ + first * stride;
    for (i64 j = 0; j < length_; j += kKeys) {
      ahead.after(kSums);
      const T* keys[kKeys];
      UNROLLED_FOR (int m = 0; m < kKeys; m++) keys[m] = keys_[std::min(j + m, length_ - 1)];
      Vec sums[kSums / kLanes][kLanes];
      clear(sums);
      for_pairs(width_of(op_.keys), [&](i64 i, auto count) INLINED {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
          UNROLLED_FOR (int m = 0; m < kKeys; m++) {
            const Vec key = load_half(keys[m] + i, half, count);
            UNROLLED_FOR (int n = 0, at = m; n < Size; n++, at += kKeys)
              add_product(sums[at / kLanes][at % kLanes], load(q + n * stride + i + half * kLanes), key);
          }
          compiler_barrier();
        }
      });
      float products[kSums];  // [Size, kKeys]
      UNROLLED_FOR (int v = 0; v < kSums / kLanes; v++) store(products + v * kLanes, lane_sums(sums[v]));
      UNROLLED_FOR (int n = 0; n < Size; n++)
        std::memcpy(terms_ + (first + n) * kKeyBlock + j, products + n * kKeys, kKeys * sizeof(float));
    }
  }

  // Turns one query's dot products into terms of its softmax, and rescales what it has so far.
  void update_softmax(i64 query, i64 first_key) {
    float* terms = terms_ + query * kKeyBlock;
    const Vec slope = splat(op_.slopes ? op_.slopes[head_ + query] : 0);
    const float* bias = op_.distance_bias.at_or_null(row_, head_ + query);
    const int distance = op_.batch.positions[row_] - first_key;
    Vec peaks = splat(peaks_[query]);
    Vec total{};
    for (int j = 0; j < length_; j += kLanes) {
      const Ints key = lane_numbers() + j;
      const Vec products = kScaled<T> ? load(terms + j) * load(key_scales_ + j) : load(terms + j);
      Vec scores = op_.score(products, slope, distance - key);
      if (bias) scores += op_.biases(distance - key, [bias](int) { return bias; });
      scores = key < int(length_) ? scores : splat(-kInfinity);
      store(terms + j, scores);
      peaks = at_least(peaks, scores);
    }
    const float peak = lane_max(peaks);
    for (int j = 0; j < length_; j += kLanes) {
      const Vec term = exp(load(terms + j) - peak);
      store(terms + j, kScaled<T> ? term * load(value_scales_ + j) : term);
      total += term;
    }
    if (peak != peaks_[query]) {
      const float rescale = exp(splat(peaks_[query] - peak))[0];
      float* sums = sums_ + query * padded(op_.values);
      for (i64 i = 0; i < padded(op_.values); i += kLanes) store(sums + i, load(sums + i) * rescale);
      totals_[query] *= rescale;
      peaks_[query] = peak;
    }
    totals_[query] += lane_sum(total);
  }

  template <int Size, int Pairs, class Count>
  OUTLINED void add_values(i64 first, i64 channel, Count count, RowsAhead<T>& ahead) {
    constexpr int kRun = 8;  // keys between prefetches
    const float* terms = terms_ + first * kKeyBlock;
    Vec sums[Size][2 * Pairs];
    clear(sums);
    for (i64 j = 0; j < length_;) {
      ahead.after(kRun * Size * Pairs * count);
      for (const i64 end = std::min(j + kRun, length_); j < end; j++) {
        UNROLLED_FOR (int v = 0; v < 2 * Pairs; v++) {
          const Vec value = load_half(values_[j] + channel + v / 2 * kPair, v % 2, count);
          UNROLLED_FOR (int n = 0; n < Size; n++) add_product(sums[n][v], splat(terms[n * kKeyBlock + j]), value);
        }
      }
    }
    UNROLLED_FOR (int n = 0; n < Size; n++) {
      float* to = sums_ + (first + n) * padded(op_.values) + channel;
      UNROLLED_FOR (int v = 0; v < 2 * Pairs; v++) store(to + v * kLanes, load(to + v * kLanes) + sums[n][v]);
    }
  }

  const Attention& op_;
  const Queries queries_;
  const i64 count_;
  const i64 row_;
  const i64 head_;
  float* const terms_;  // [queries, kKeyBlock]
  float* const q_;      // [queries, key_width]. These two have each pair in the order of `load_half`.
  float* const sums_;   // [queries, value_width]
  float* const peaks_;
  float* const totals_;
  i64 length_ = 0;  // of the current block
  const T* keys_[kKeyBlock];
  const T* values_[kKeyBlock];
  float key_scales_[kKeyBlock] = {};
  float value_scales_[kKeyBlock] = {};
};
