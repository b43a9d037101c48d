// Attention for the heads of one row, as in decoding. Lanes run along a head's width, and pages
// are read in place.
#pragma once

#include "attention.h"

template <class T>
class DecodeAttention {
 public:
  static constexpr i64 kBlock = kKeyBlock;

  static i64 scratch_size(const Attention& op, i64 queries) {
    return queries * (kKeyBlock + width_of(op.values) + 2);
  }

  DecodeAttention(const Attention& op, Queries queries, float* scratch)
      : op_(op),
        queries_(queries),
        count_(queries.numbers.size()),
        row_(op.row_of(queries.numbers.begin)),
        head_(op.head_of(queries.numbers.begin, queries.kv_head)),
        terms_(scratch),
        sums_(terms_ + count_ * kKeyBlock),
        peaks_(sums_ + count_ * width_of(op.values)),
        totals_(peaks_ + count_) {
    std::fill_n(scratch, scratch_size(op, count_), 0.0f);
    std::fill_n(peaks_, count_, kLowest);
  }

  // Pages are scattered, so hardware prefetch cannot follow them. This block's values are prefetched while
  // its keys are multiplied. The next block's keys, up to `end`, are prefetched while the values are summed.
  void add_block(Range block, i64 end) {
    length_ = block.size();
    find(op_.keys, block, keys_, key_scales_);
    find(op_.values, block, values_, value_scales_);
    const Range next{std::min(block.end, end - 1), std::min(block.end + length_, end)};
    find(op_.keys, next, next_keys_, nullptr);
    std::fill(next_keys_ + next.size(), next_keys_ + length_, next_keys_[0]);
    in_bundles([&](i64 first, auto size) { multiply_keys<size()>(first); });
    for (i64 query = 0; query < count_; query++) update_softmax(query, block.begin);
    in_bundles([&](i64 first, auto size) {
      const i64 width = width_of(op_.values);
      constexpr int kVectors = size() == 4 ? 2 : 4;
      i64 i = 0;
      for (; i + kVectors * kLanes <= width; i += kVectors * kLanes)
        add_values<size(), kVectors>(first, i, Int<kLanes>());
      for_vectors(width - i, [&](i64 rest, auto lanes) { add_values<size(), 1>(first, i + rest, lanes); });
    });
  }

  Partial result(i64 query) { return {peaks_[query], totals_[query], sums_ + query * width_of(op_.values)}; }

 private:
  // The table is read once for each page.
  INLINE void find(const KvPages& pages, Range keys, const T** found, float* scales) const {
    for (i64 at = keys.begin, j = 0; at < keys.end;) {
      const i64 position = op_.position_of(queries_, at);
      const Entry<T> first = entry_at<T>(pages, op_.table, queries_.sequence, queries_.kv_head, position);
      i64 count = std::min(keys.end - at, kPageSize - position % kPageSize);
      if (op_.chosen) count = std::min(count, op_.block - at % op_.block);
      for (i64 i = 0; i < count; i++) found[j + i] = first.data + i * pages.view.stride[2];
      if (kScaled<T> && scales) std::copy_n(first.scale, count, scales + j);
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
  OUTLINED void multiply_keys(i64 first) {
    constexpr int kKeys = Size == 4 ? 2 : 4;
    const i64 value_bytes = width_of(op_.values) * sizeof(T);
    const float* q[Size];
    UNROLLED_FOR (int n = 0; n < Size; n++) q[n] = op_.q.at(row_, head_ + first + n);
    for (i64 j = 0; j < length_; j += kKeys) {
      const T* keys[kKeys];
      UNROLLED_FOR (int m = 0; m < kKeys; m++) {
        const i64 key = std::min(j + m, length_ - 1);
        keys[m] = keys_[key];
        if (first == 0) prefetch_bytes(values_[key], 0, value_bytes);
      }
      Vec sums[Size][kKeys];
      clear(sums);
      for_vectors(width_of(op_.keys), [&](i64 i, auto lanes) INLINED {
        UNROLLED_FOR (int m = 0; m < kKeys; m++) {
          const Vec key = load(keys[m] + i, lanes);
          UNROLLED_FOR (int n = 0; n < Size; n++) add_product(sums[n][m], load(q[n] + i, lanes), key);
        }
      });
      UNROLLED_FOR (int n = 0; n < Size; n++)
        UNROLLED_FOR (int m = 0; m < kKeys; m++)
          terms_[(first + n) * kKeyBlock + j + m] = lane_sum(sums[n][m]);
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
      float* sums = sums_ + query * width_of(op_.values);
      for_vectors(width_of(op_.values), [&](i64 i, auto lanes) INLINED {
        store(sums + i, load(sums + i, lanes) * rescale, lanes);
      });
      totals_[query] *= rescale;
      peaks_[query] = peak;
    }
    totals_[query] += lane_sum(total);
  }

  template <int Size, int Vectors, class Lanes>
  OUTLINED void add_values(i64 first, i64 channel, Lanes lanes) {
    const float* terms = terms_ + first * kKeyBlock;
    Vec sums[Size][Vectors];
    clear(sums);
    for (i64 j = 0; j < length_; j++) {
      UNROLLED_FOR (unsigned line = 0; line < Vectors * kLanes * sizeof(T); line += kLine)
        prefetch(next_keys_[j], channel * sizeof(T) + line);
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        const Vec value = load(values_[j] + channel + v * kLanes, lanes);
        UNROLLED_FOR (int n = 0; n < Size; n++)
          add_product(sums[n][v], splat(terms[n * kKeyBlock + j]), value);
      }
    }
    UNROLLED_FOR (int n = 0; n < Size; n++) {
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        float* to = sums_ + (first + n) * width_of(op_.values) + channel + v * kLanes;
        store(to, load(to, lanes) + sums[n][v], lanes);
      }
    }
  }

  const Attention& op_;
  const Queries queries_;
  const i64 count_;
  const i64 row_;
  const i64 head_;
  float* const terms_;  // [queries, kKeyBlock]
  float* const sums_;   // [queries, value_width]
  float* const peaks_;
  float* const totals_;
  i64 length_ = 0;  // of the current block
  const T* keys_[kKeyBlock];
  const T* values_[kKeyBlock];
  const T* next_keys_[kKeyBlock];
  float key_scales_[kKeyBlock] = {};
  float value_scales_[kKeyBlock] = {};
};
