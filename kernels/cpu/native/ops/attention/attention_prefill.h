// Attention for many queries at once, as in prefill. A lane is a query, so the softmax needs no
// reduction across lanes, and neither keys nor values need transposing.
#pragma once

#include "query_strip.h"

constexpr int kMostQueries = 96;  // in one task, which converts each block of keys once for all of them

// out[r] = rescales * out[r] + the sum over k of a[r * row_stride + k * k_stride] * b[k], where the
// rows of b and out are strips. Without rescales, out is overwritten.
template <int Rows, class RowStride, class KStride>
OUTLINED void multiply_strip(const float* a, RowStride row_stride, KStride k_stride, const float* b,
                             i64 depth, const float* rescales, float* out) {
  Vec sums[Rows][kTileVectors];
  clear(sums);
  _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++, a += k_stride, b += kStrip) {
    Vec strip[kTileVectors];
    UNROLLED_FOR (int v = 0; v < kTileVectors; v++) strip[v] = load(b + v * kLanes);
    UNROLLED_FOR (int r = 0; r < Rows; r++) {
      const Vec value = splat(a[r * row_stride]);
      UNROLLED_FOR (int v = 0; v < kTileVectors; v++) add_product(sums[r][v], value, strip[v]);
    }
  }
  UNROLLED_FOR (int r = 0; r < Rows; r++) {
    UNROLLED_FOR (int v = 0; v < kTileVectors; v++) {
      float* to = out + r * kStrip + v * kLanes;
      store(to, rescales ? multiply_add(load(to), load(rescales + v * kLanes), sums[r][v]) : sums[r][v]);
    }
  }
}

// The same for any number of rows. One of the strides is 1, and passing it as a constant saves registers and
// address arithmetic.
template <class RowStride, class KStride>
void multiply_strips(const float* a, RowStride row_stride, KStride k_stride, const float* b, i64 depth,
                     const float* rescales, float* out, i64 rows) {
  for (i64 row = 0; row < rows; row += kTileRows)
    with_constant<kTileRows>(rows - row, [&](auto count) {
      multiply_strip<count()>(a + row * row_stride, row_stride, k_stride, b, depth, rescales,
                              out + row * kStrip);
    });
}

template <class T>
class PrefillAttention {
 public:
  static constexpr i64 kBlock = kKeyBlock;

  static i64 scratch_size(const Attention& op, i64 queries) {
    const i64 widths = width_of(op.keys) + width_of(op.values);
    return (round_up(queries, kStrip) + kKeyBlock) * widths + kKeyBlock * kStrip +
           kLanes * width_of(op.values);
  }

  PrefillAttention(const Attention& op, Queries queries, float* scratch)
      : op_(op),
        queries_(queries),
        key_width_(width_of(op.keys)),
        value_width_(width_of(op.values)),
        count_(ceil_div(queries.numbers.size(), kStrip)) {
    const auto take = [&](i64 floats) { return std::exchange(scratch, scratch + floats); };
    terms_ = take(kKeyBlock * kStrip);
    for (i64 s = 0; s < count_; s++) {
      strips_[s].q = take(key_width_ * kStrip);
      strips_[s].sums = take(value_width_ * kStrip);
      begin(strips_[s], queries.numbers.begin + s * kStrip);
    }
    keys_ = take(kKeyBlock * key_width_);
    values_ = take(kKeyBlock * value_width_);
    result_ = take(kLanes * value_width_);
  }

  void add_block(Range block, i64) {
    for (i64 j = 0; j < block.size(); j++) {
      const i64 sequence = queries_.sequence;
      const i64 head = queries_.kv_head;
      const i64 position = op_.position_of(queries_, block.begin + j);
      entry_at<T>(op_.keys, op_.table, sequence, head, position).get(keys_ + j * key_width_, key_width_);
      entry_at<T>(op_.values, op_.table, sequence, head, position)
          .get(values_ + j * value_width_, value_width_);
    }
    for (i64 s = 0; s < count_; s++) {
      Strip& strip = strips_[s];
      const Range seen{std::max(block.begin, strip.keys.begin), std::min(block.end, strip.keys.end)};
      if (seen.size() <= 0) continue;
      const i64 skipped = seen.begin - block.begin;
      float rescales[kStrip];
      multiply_strips(keys_ + skipped * key_width_, key_width_, Int<1>(), strip.q, key_width_, nullptr,
                      terms_, seen.size());
      for (int lane = 0; lane < kStrip; lane += kLanes)
        store(rescales + lane, update_softmax(strip, lane, seen));
      multiply_strips(values_ + skipped * value_width_, Int<1>(), value_width_, terms_, seen.size(), rescales,
                      strip.sums, value_width_);
    }
  }

  Partial result(i64 query) { return strips_[query / kStrip].result(query % kStrip, value_width_, result_); }

 private:
  struct Strip : QueryStrip {
    float* q;  // [key_width, kStrip]
  };

  void begin(Strip& strip, i64 first) {
    std::fill_n(strip.sums, value_width_ * kStrip, 0.0f);
    const float* q[kStrip];
    strip.begin(op_, queries_, first, q);
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      for_vectors(key_width_, [&](i64 i, auto lanes) INLINED {
        Bits square[kLanes];
        UNROLLED_FOR (int j = 0; j < kLanes; j++) square[j] = read<Bits>(q[lane + j] + i, lanes);
        transpose(square);
        UNROLLED_FOR (int j = 0; j < kLanes; j++)
          if (j < lanes) write(strip.q + (i + j) * kStrip + lane, square[j]);
      });
    }
  }

  // Turns one vector of queries' dot products into terms of their softmax. Returns the factor by which
  // their earlier terms shrink.
  Vec update_softmax(Strip& strip, int lane, Range keys) {
    const auto score = strip.scorer(op_, lane);
    const Vec before = load(strip.peaks + lane);
    float* const terms = terms_ + lane;
    Vec peaks = before;
    Vec total{};
    for (i64 j = 0; j < keys.size(); j++) {
      const Vec scores = score(load(terms + j * kStrip), keys.begin + j);
      store(terms + j * kStrip, scores);
      peaks = at_least(peaks, scores);
    }
    for (i64 j = 0; j < keys.size(); j++) {
      const Vec term = exp(load(terms + j * kStrip) - peaks);
      store(terms + j * kStrip, term);
      total += term;
    }
    const Vec rescale = exp(before - peaks);
    store(strip.peaks + lane, peaks);
    store(strip.totals + lane, multiply_add(load(strip.totals + lane), rescale, total));
    return rescale;
  }

  const Attention& op_;
  const Queries queries_;
  const i64 key_width_;
  const i64 value_width_;
  const i64 count_;
  Strip strips_[kMostQueries / kStrip];
  float* terms_;   // [kKeyBlock, kStrip]
  float* keys_;    // [kKeyBlock, key_width]: the current block, as float32
  float* values_;  // [kKeyBlock, value_width]
  float* result_;  // [kLanes, value_width]
};
