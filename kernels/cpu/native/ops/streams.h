// Mixing several residual streams.
#pragma once

#include "../runtime/thread_pool.h"
#include "../simd/elementary.h"

constexpr int kMaxStreams =
    16;  // MAX_STREAMS in kernels/ops/streams.py, which checks each operation against it

struct ProjectStreams : ProjectStreamsFields {
  static constexpr int kTokens = kLanes == 16 ? 4 : 2;  // as many as leave the sums in registers
  static constexpr int kRows = 4;

  i64 work() const { return x.size[0] * x.size[1] * weight.size[0] / 4; }

  void run(ThreadPool& pool) const {
    const i64 row_tiles = ceil_div(weight.size[0], kRows);
    pool.parallel_for(ceil_div(x.size[0], kTokens) * row_tiles, [&](i64 task) {
      const i64 token = task / row_tiles * kTokens;
      with_constant<kTokens>(x.size[0] - token, [&](auto tokens) {
        tile<decltype(tokens)::value>(token, task % row_tiles * kRows);
      });
    });
  }

  template <int Tokens>
  OUTLINED void tile(i64 token, i64 row) const {
    const i64 rows = std::min<i64>(kRows, weight.size[0] - row);
    const float* weights[kRows];
    for (int r = 0; r < kRows; r++) weights[r] = weight.at(row + std::min<i64>(r, rows - 1));
    Vec sums[Tokens][kRows + 1];  // the last is of the squares
    clear(sums);
    for_vectors(x.size[1], [&](i64 i, auto lanes) INLINED {
      UNROLLED_FOR (int t = 0; t < Tokens; t++) {
        const Vec value = load(x.at(token + t) + i, lanes);
        UNROLLED_FOR (int r = 0; r < kRows; r++)
          sums[t][r] = multiply_add(value, load(weights[r] + i, lanes), sums[t][r]);
        sums[t][kRows] = multiply_add(value, value, sums[t][kRows]);
      }
    });
    UNROLLED_FOR (int t = 0; t < Tokens; t++) {
      const float scale = 1 / std::sqrt(lane_sum(sums[t][kRows]) / x.size[1] + float(eps));
      UNROLLED_FOR (int r = 0; r < kRows; r++)
        if (r < rows) out.at(token + t)[row + r] = scale * lane_sum(sums[t][r]);
    }
  }
};

// A token has few weights, so each lane of a vector takes one token.
struct WeighStreams : WeighStreamsFields {
  i64 work() const { return ceil_div(logits.size[0], kLanes) * logits.size[1] * (50 + 8 * iterations); }

  void run(ThreadPool& pool) const {
    pool.parallel_for(ceil_div(logits.size[0], kLanes), [&](i64 task) { weigh(task * kLanes); });
  }

  void weigh(i64 first) const {
    const i64 tokens = std::min<i64>(kLanes, logits.size[0] - first);
    const i64 columns = logits.size[1];
    Vec z[kMaxStreams * (2 + kMaxStreams)];
    for (i64 column = 0; column < columns; column++) {
      Vec values{};
      for (i64 t = 0; t < tokens; t++) values[t] = logits.at(first + t)[column];
      const i64 part = std::min<i64>(column / streams, 2);
      values = values * scale[part] + offset[column];
      if (part == 0) values = sigmoid(values) + float(eps);
      if (part == 1) values = float(write_scale) * sigmoid(values) + float(write_eps);
      z[column] = values;
    }
    if (columns > 2 * streams) sinkhorn(z + 2 * streams);
    for (i64 t = 0; t < tokens; t++)
      for (i64 column = 0; column < columns; column++) out.at(first + t)[column] = z[column][t];
  }

  void sinkhorn(Vec* matrix) const {
    for (Vec* row = matrix; row < matrix + streams * streams; row += streams) {
      Vec largest = row[0];
      for (i64 j = 1; j < streams; j++) largest = at_least(largest, row[j]);
      for (i64 j = 0; j < streams; j++) row[j] = exp(row[j] - largest);
      normalise(row, 1, 0);
      for (i64 j = 0; j < streams; j++) row[j] += float(eps);
    }
    for (i64 iteration = 0; iteration < iterations; iteration++) {
      if (iteration)
        for (i64 i = 0; i < streams; i++) normalise(matrix + i * streams, 1, eps);
      for (i64 j = 0; j < streams; j++) normalise(matrix + j, streams, eps);
    }
  }

  // Divides one row or column by its sum plus `added`.
  void normalise(Vec* line, i64 stride, float added) const {
    Vec sum{};
    for (i64 i = 0; i < streams; i++) sum += line[i * stride];
    const Vec inverse = 1.0f / (sum + added);
    for (i64 i = 0; i < streams; i++) line[i * stride] *= inverse;
  }
};

// Calls body(token, first column, columns) on pieces of the streams, so that even one token can be divided.
template <class Body>
INLINE void for_stream_pieces(ThreadPool& pool, const Floats& streams, Body body) {
  constexpr i64 kPiece = 1024;
  const i64 pieces = ceil_div(streams.size[2], kPiece);
  pool.parallel_for(streams.size[0] * pieces, [&](i64 task) {
    const i64 first = task % pieces * kPiece;
    body(task / pieces, first, std::min(kPiece, streams.size[2] - first));
  });
}

struct SumStreams : SumStreamsFields {
  i64 work() const { return streams.size[0] * streams.size[1] * streams.size[2] / 4; }

  void run(ThreadPool& pool) const {
    const i64 count = streams.size[1];
    for_stream_pieces(pool, streams, [&](i64 token, i64 first, i64 columns) {
      float factors[kMaxStreams];
      for (i64 s = 0; s < count; s++) factors[s] = float(scale) * (weights ? weights.at(token)[s] : 1);
      const float* from = streams.at(token) + first;
      const i64 stride = streams.stride[1];
      float* to = out.at(token) + first;
      for_vectors(columns, [&](i64 i, auto lanes) INLINED {
        Vec sum{};
        for (i64 s = 0; s < count; s++)
          sum = multiply_add(splat(factors[s]), load(from + s * stride + i, lanes), sum);
        store(to + i, sum, lanes);
      });
    });
  }
};

struct MixStreams : MixStreamsFields {
  i64 work() const { return streams.size[0] * streams.size[1] * streams.size[2] / (matrix ? 1 : 2); }

  void run(ThreadPool& pool) const {
    for_stream_pieces(pool, streams, [&](i64 token, i64 first, i64 columns) { mix(token, first, columns); });
  }

  void mix(i64 token, i64 first, i64 columns) const {
    const i64 count = streams.size[1];
    const i64 stride = streams.stride[1];
    const i64 matrix_stride = matrix.stride[1];
    const bool keeps = keep;
    float* values = streams.at(token) + first;
    const float* factors = matrix.at_or_null(token);
    const float* gain = gains.at_or_null(token);
    const float* added = branch ? branch.at(token) + first : nullptr;
    for_vectors(columns, [&](i64 i, auto lanes) INLINED {
      Vec before[kMaxStreams];
      for (i64 s = 0; s < count; s++) before[s] = load(values + s * stride + i, lanes);
      for (i64 to = 0; to < count; to++) {
        Vec sum = keeps ? before[to] : Vec{};
        if (factors)
          for (i64 s = 0; s < count; s++)
            sum = multiply_add(splat(factors[s * matrix_stride + to]), before[s], sum);
        if (added) sum = multiply_add(splat(gain[to]), load(added + i, lanes), sum);
        store(values + to * stride + i, sum, lanes);
      }
    });
  }
};
