// Attention for many queries at once, in bfloat16 tiles. As in attention_prefill.h, a lane is a query:
//     products[key, query]  = keys[key, :] * queries[:, query]
//     sums[column, query]  += values[column, :] * terms[:, query]
// Queries and the softmax's terms are rounded to bfloat16. Keys and values are not: an int8 cache's codes are
// exact in bfloat16, and their scales go to the products and to the terms.
#pragma once

#include "query_strip.h"

#ifdef SPECLOOM_AMX
#include "../../simd/amx.h"
#else
#include "../../simd/tiles.h"
#endif

constexpr i64 kMostTiledQueries = 512;  // in one task, which makes tiles of each block of keys once for all

template <class T>
constexpr bool kSuitsTiles = std::is_same_v<T, BFloat16> || kScaled<T>;

// 2^x to 1 part in 10,000, which is finer than bfloat16. Zero for -inf.
INLINE Vec rough_exp2(Vec x) {
  x = at_least(x, splat(-200));
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
  Vec series = splat(0.078024523f);
  UNROLLED_FOR (float term : {0.22606716f, 0.69583354f, 0.99992522f})
    series = multiply_add(series, fraction, splat(term));
  return _mm512_scalef_ps(series, x);
}

// sums = (add ? sums : 0) + left * right, over `steps` tiles of depth. `sums` is [kAmxSide, kAmxSide].
#ifdef SPECLOOM_AMX
INLINE void multiply_tiles(AmxOperand left, AmxOperand right, i64 steps, bool add, float* sums) {
  amx_matmul(left, right, steps, kAmxSide, add, sums, [](i64) {});
}
#else
OUTLINED inline void multiply_tiles(AmxOperand left, AmxOperand right, i64 steps, bool add, float* sums) {
  for (i64 row = 0; row < kAmxSide; row += kTileRows, sums += kTileRows * kAmxSide) {
    Vec held[kTileRows][2];
    UNROLLED_FOR (int r = 0; r < kTileRows; r++)
      UNROLLED_FOR (int v = 0; v < 2; v++) held[r][v] = add ? load(sums + r * kAmxSide + v * kLanes) : Vec{};
    for (i64 step = 0; step < steps; step++) {
      const Bits* const rows = left.tiles[row / kAmxRows * left.apart + step].rows + row % kAmxRows;
      for (int pair = 0; pair < kAmxRows; pair++) {
        const Bits both[2] = {right.tiles[step].rows[pair], right.tiles[right.apart + step].rows[pair]};
        UNROLLED_FOR (int r = 0; r < kTileRows; r++) {
          const Bits word = splat_word(reinterpret_cast<const char*>(rows + r) + 4 * pair);
          UNROLLED_FOR (int v = 0; v < 2; v++) held[r][v] = pair_dot(word, both[v], held[r][v]);
        }
      }
    }
    UNROLLED_FOR (int r = 0; r < kTileRows; r++)
      UNROLLED_FOR (int v = 0; v < 2; v++) store(sums + r * kAmxSide + v * kLanes, held[r][v]);
  }
}
#endif

template <class T>
class TiledAttention {
  static_assert(kStrip == kAmxSide);

 public:
  static constexpr i64 kBlock = 128;

  static i64 scratch_size(const Attention& op, i64 queries) {
    const i64 key_width = round_up(width_of(op.keys), kAmxDepth);
    const i64 value_width = round_up(width_of(op.values), kAmxSide);
    return round_up(queries, kStrip) * (key_width / 2 + value_width) +
           kBlock * (key_width + value_width) / 2 + kBlock * kStrip * 3 / 2 + kLanes * value_width;
  }

  TiledAttention(const Attention& op, Queries queries, float* scratch)
      : op_(op),
        queries_(queries),
        key_steps_(ceil_div(width_of(op.keys), kAmxDepth)),
        value_width_(round_up(width_of(op.values), kAmxSide)),
        count_(ceil_div(queries.numbers.size(), kStrip)) {
    const auto take = [&](i64 floats) { return std::exchange(scratch, scratch + floats); };
    const auto take_tiles = [&](i64 count) {
      return reinterpret_cast<AmxTile*>(take(count * kAmxTileFloats));
    };
    keys_ = take_tiles(kBlock / kAmxRows * key_steps_);
    values_ = take_tiles(value_width_ / kAmxRows * kBlockSteps);
    terms_ = take_tiles(2 * kBlockSteps);
    products_ = take(kBlock * kStrip);
    result_ = take(kLanes * value_width_);
    for (i64 s = 0; s < count_; s++) {
      strips_[s].q = take_tiles(2 * key_steps_);
      strips_[s].sums = take(value_width_ * kStrip);
      begin(strips_[s], queries.numbers.begin + s * kStrip);
    }
  }

  void add_block(Range block, i64) {
    make_tiles(block);
    for (i64 s = 0; s < count_; s++) {
      Strip& strip = strips_[s];
      const Range seen{std::max(block.begin, strip.keys.begin), std::min(block.end, strip.keys.end)};
      if (seen.size() <= 0) continue;
      const Range steps{(seen.begin - block.begin) / kAmxDepth, ceil_div(seen.end - block.begin, kAmxDepth)};
      for (i64 step = steps.begin; step < steps.end; step++) {
        multiply_tiles({keys_ + 2 * step * key_steps_, key_steps_}, {strip.q, key_steps_}, key_steps_, false,
                       products_ + step * kAmxDepth * kStrip);
      }
      for (int lane = 0; lane < kStrip; lane += kLanes)
        update_softmax(strip, lane, block, {steps.begin * kAmxDepth, steps.end * kAmxDepth});
      for (i64 column = 0; column < value_width_; column += kAmxSide) {
        const AmxOperand values{values_ + column / kAmxRows * kBlockSteps + steps.begin, kBlockSteps};
        multiply_tiles(values, {terms_ + steps.begin, kBlockSteps}, steps.size(), true, strip.sums + column * kStrip);
      }
    }
  }

  Partial result(i64 query) {
    return strips_[query / kStrip].result(query % kStrip, width_of(op_.values), result_);
  }

 private:
  static constexpr i64 kBlockSteps = kBlock / kAmxDepth;
  // A query's peak is raised only when a score passes it by this much, so the sums are seldom rescaled.
  // Any peak gives the same softmax, as long as no term overflows.
  static constexpr float kSlack = 5;

  struct Strip : QueryStrip {
    AmxTile* q;  // [2, key_steps]
  };

  void begin(Strip& strip, i64 first) {
    std::fill_n(strip.sums, value_width_ * kStrip, 0.0f);
    const float* q[kStrip];
    strip.begin(op_, queries_, first, q);
    for (int side = 0; side < 2; side++) {
      for (i64 step = 0; step < key_steps_; step++) {
        Bits square[kLanes];
        UNROLLED_FOR (int j = 0; j < kLanes; j++)
          square[j] = left_row(q[side * kLanes + j], step, width_of(op_.keys));
        transpose(square);
        UNROLLED_FOR (int j = 0; j < kLanes; j++) strip.q[side * key_steps_ + step].rows[j] = square[j];
      }
    }
  }

  // Columns 32 * step onwards of a vector, as bfloat16.
  template <class From>
  static INLINE Bits left_row(const From* from, i64 step, i64 width) {
    const i64 left = width - step * kAmxDepth;
    from += step * kAmxDepth;
    if constexpr (std::is_same_v<From, BFloat16>)
      return Bits(_mm512_maskz_loadu_epi16((i64(1) << std::min<i64>(left, kAmxDepth)) - 1, from));
    const auto [first, second] = load_two(from, left);
    return to_bfloat16(first, second);
  }

  // The last key is repeated to fill the last step. Its terms there are zero.
  OUTLINED void make_tiles(Range block) {
    const auto entry = [&](const KvPages& pages, i64 j) INLINED {
      return entry_at<T>(pages, op_.table, queries_.sequence, queries_.kv_head,
                         op_.position_of(queries_, std::min(block.begin + j, block.end - 1)));
    };
    for (i64 first = 0; first < block.size(); first += kAmxDepth) {
      const T* values[kAmxDepth];
      for (i64 j = first; j < first + kAmxDepth; j++) {
        const Entry<T> key = entry(op_.keys, j);
        const Entry<T> value = entry(op_.values, j);
        for (i64 step = 0; step < key_steps_; step++)
          keys_[j / kAmxRows * key_steps_ + step].rows[j % kAmxRows] =
              left_row(key.data, step, width_of(op_.keys));
        values[j - first] = value.data;
        if constexpr (kScaled<T>) {
          key_scales_[j] = *key.scale;
          value_scales_[j] = *value.scale;
        }
      }
      for (i64 step = 0; step < value_width_ / kAmxDepth; step++)
        transpose_values(values, step, values_ + 2 * step * kBlockSteps + first / kAmxDepth);
    }
  }

  // 32 keys by 32 columns become two left tiles, with a row for each column.
  INLINE void transpose_values(const T* (&values)[kAmxDepth], i64 step, AmxTile* to) const {
    for (int side = 0; side < 2; side++, to += kBlockSteps) {
      const Ints columns = lane_numbers() + side * kLanes;
      const __m512i interleaved = __m512i(columns | (columns + kAmxDepth) << 16);
      Bits square[kLanes];
      UNROLLED_FOR (int j = 0; j < kLanes; j++) {
        const Bits even = left_row(values[2 * j], step, width_of(op_.values));
        const Bits odd = left_row(values[2 * j + 1], step, width_of(op_.values));
        square[j] = Bits(_mm512_permutex2var_epi16(__m512i(even), interleaved, __m512i(odd)));
      }
      transpose(square);
      UNROLLED_FOR (int j = 0; j < kLanes; j++) to->rows[j] = square[j];
    }
  }

  // Turns one vector of queries' products with the block's keys `span` into the right tiles of their terms.
  OUTLINED void update_softmax(Strip& strip, int lane, Range block, Range span) {
    constexpr float kLog2E = 1.44269504f;
    float* const products = products_ + lane;
    const Range keys{block.begin + span.begin, block.begin + span.end};
    // Usually every query sees every key, and a score is a multiple of its product.
    const bool plain = !kScaled<T> && !op_.soft_cap && !op_.slopes && !op_.distance_bias && op_.scale > 0 &&
                       keys.end <= block.end && keys.begin >= strip.oldest[lane + kLanes - 1] &&
                       keys.end <= strip.positions[lane] + 1;
    if (!plain) {
      const auto score = strip.scorer(op_, lane);
      for (i64 j = span.begin; j < span.end; j++) {
        const Vec product = load(products + j * kStrip) * (kScaled<T> ? key_scales_[j] : 1);
        store(products + j * kStrip, j < block.size() ? score(product, block.begin + j) : splat(-kInfinity));
      }
    }
    const float scale = plain ? op_.scale : 1;
    const Vec peaks = raise_peaks(strip, lane, highest(products, span) * scale);
    const Vec shift = at_most(peaks * -kLog2E, splat(-kLowest));
    AmxTile* const terms = terms_ + lane / kLanes * kBlockSteps;
    Vec totals[2] = {};
    for (i64 j = span.begin; j < span.end; j += 2) {
      Vec pair[2];
      UNROLLED_FOR (int i = 0; i < 2; i++) {
        pair[i] = rough_exp2(multiply_add(load(products + (j + i) * kStrip), splat(scale * kLog2E), shift));
        totals[i] += pair[i];
        if constexpr (kScaled<T>) pair[i] *= value_scales_[j + i];
      }
      terms[j / kAmxDepth].rows[j % kAmxDepth / 2] = right_row(pair[0], pair[1]);
    }
    store(strip.totals + lane, load(strip.totals + lane) + totals[0] + totals[1]);
  }

  static INLINE Vec highest(const float* scores, Range span) {
    Vec peaks[4] = {splat(kLowest), splat(kLowest), splat(kLowest), splat(kLowest)};
    for (i64 j = span.begin; j < span.end; j += 4)
      UNROLLED_FOR (int i = 0; i < 4; i++) peaks[i] = at_least(peaks[i], load(scores + (j + i) * kStrip));
    return at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3]));
  }

  INLINE Vec raise_peaks(Strip& strip, int lane, Vec highest) const {
    const Vec before = load(strip.peaks + lane);
    if (!_mm512_cmp_ps_mask(highest, before + kSlack, _CMP_GT_OQ)) return before;
    const Vec peaks = at_least(before, highest);
    const Vec rescale = exp(before - peaks);
    store(strip.peaks + lane, peaks);
    store(strip.totals + lane, load(strip.totals + lane) * rescale);
    for (float* sum = strip.sums + lane; sum < strip.sums + value_width_ * kStrip; sum += kStrip)
      store(sum, load(sum) * rescale);
    return peaks;
  }

#ifdef SPECLOOM_AMX
  const AmxScope scope_;
#endif
  const Attention& op_;
  const Queries queries_;
  const i64 key_steps_;
  const i64 value_width_;  // padded to whole tiles
  const i64 count_;
  Strip strips_[kMostTiledQueries / kStrip];
  AmxTile* keys_;    // [kBlock / 16, key_steps]
  AmxTile* values_;  // [value_width / 16, kBlockSteps]
  AmxTile* terms_;   // [2, kBlockSteps]
  float* products_;  // [kBlock, kStrip]
  float* result_;    // [kLanes, value_width]
  float key_scales_[kBlock];
  float value_scales_[kBlock];
};
