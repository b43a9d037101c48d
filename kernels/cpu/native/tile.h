// The innermost loop of a matrix product: a few rows of activations times a few panels of weights.
// A lane is an output column, so sums are never reduced across lanes. All that depends on how weights
// are stored is in a format, which multiply() in product.h chooses.
#pragma once

#include "operands.h"

// A format adds the products of two input columns, `k` and `k + 1`, to the sums. `weights[p]` is
// the start of panel p.
template <class T>
struct Widened {
  using Input = float;
  static constexpr int kStepBytes = 2 * kPanel * sizeof(T);  // of one panel, for two columns

  static INLINE Vec column(const char* panel, i64 k, int second, int lane) {
    const T* pair = reinterpret_cast<const T*>(panel) + k * kPanel;
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Bits both = read<Bits>(pair + 2 * lane);
      return Vec(second ? both & 0xffff0000 : both << 16);
    } else {
      return load(pair + second * kPanel + lane);
    }
  }

  template <int Columns, int Rows, int Vectors>
  static INLINE void add(Vec (&sums)[Rows][Vectors], const float* const* x, const char* const* weights,
                         i64 k) {
    UNROLLED_FOR (int c = 0; c < Columns; c++) {
      Vec w[Vectors];
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        w[v] = column(weights[v * kLanes / kPanel], k, c, v * kLanes % kPanel);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Vec value = splat(x[r][k + c]);
        UNROLLED_FOR (int v = 0; v < Vectors; v++) add_product(sums[r][v], value, w[v]);
      }
    }
  }
};

#ifdef SPECLOOM_PAIR_DOT
// bfloat16 on both sides. Inputs are padded with a zero to whole pairs, as weights are.
struct Paired {
  using Input = BFloat16;
  static constexpr int kStepBytes = 2 * kPanel * sizeof(BFloat16);
  static_assert(kLanes == kPanel);

  template <int Columns, int Rows, int Vectors>
  static INLINE void add(Vec (&sums)[Rows][Vectors], const Input* const* x, const char* const* weights,
                         i64 k) {
    Bits w[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++) w[v] = read<Bits>(weights[v] + k * (kStepBytes / 2));
    UNROLLED_FOR (int r = 0; r < Rows; r++) {
      std::uint32_t pair;
      std::memcpy(&pair, x[r] + k, sizeof pair);
      UNROLLED_FOR (int v = 0; v < Vectors; v++) sums[r][v] = pair_dot(Bits{} + pair, w[v], sums[r][v]);
    }
  }
};
#endif

constexpr int kMostPanels = 4;

// One or two rows are bound by memory, which delivers most when several streams are read at once.
constexpr int panels_for(i64 rows) {
  return std::max<int>(kStrip / kPanel, rows == 1 ? kMostPanels : rows == 2 ? 2 : 1);
}

template <class Format>
struct Tile {
  const typename Format::Input* x[kTileRows];
  float scales[kTileRows];  // of each row's product, before the bias
  const char* weights;      // the first panel
  i64 panel_bytes, depth;
  i64 width;  // output columns wanted, which may be fewer than the tile has
  const float* bias;
  float* out;
  i64 out_stride;
  // Each step fetches from `ahead` bytes past the start of each panel, then adds `pace` to that.
  i64 ahead, pace;
};

template <class Format, int Rows>
OUTLINED void multiply_tile(const Tile<Format>& tile) {
  constexpr int kPanels = panels_for(Rows), kVectors = kPanels * kPanel / kLanes;
  const typename Format::Input* x[Rows];
  const char* weights[kPanels];
  UNROLLED_FOR (int r = 0; r < Rows; r++) x[r] = tile.x[r];
  // Past the edge the last panel is multiplied again, and the result dropped.
  UNROLLED_FOR (int p = 0; p < kPanels; p++)
    weights[p] = tile.weights + std::min<i64>(p, (tile.width - 1) / kPanel) * tile.panel_bytes;

  Vec sums[Rows][kVectors];
  clear(sums);
  const i64 depth = tile.depth, pace = tile.pace;
  i64 k = 0;
  for (i64 ahead = tile.ahead; k + 2 <= depth; k += 2, ahead += pace) {
    UNROLLED_FOR (int p = 0; p < kPanels; p++)
      UNROLLED_FOR (int line = 0; line < Format::kStepBytes; line += kLine)
        prefetch(weights[p], ahead + line);
    Format::template add<2>(sums, x, weights, k);
  }
  if (k < depth) Format::template add<1>(sums, x, weights, k);

  float results[Rows][kVectors * kLanes];
  UNROLLED_FOR (int r = 0; r < Rows; r++)
    UNROLLED_FOR (int v = 0; v < kVectors; v++) store(results[r] + v * kLanes, sums[r][v]);
  for_vectors(tile.width, [&](i64 i, auto lanes) INLINED {
    const Vec bias = tile.bias ? load(tile.bias + i, lanes) : Vec{};
    for (int r = 0; r < Rows; r++)
      store(tile.out + r * tile.out_stride + i, load(results[r] + i) * tile.scales[r] + bias, lanes);
  });
}
