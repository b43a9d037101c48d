// The matmul's microkernel: a few rows of activations times a few panels of weights, summed in registers.
// A lane is an output column, so sums are never reduced across lanes.
//
// All that depends on how weights are stored is in a format, which multiply() in matmul.h chooses.
// A format has:
//   Input              the element type of a row of activations
//   kRows, vectors()   the tallest tile, and the width of a tile of so many rows
//   kStagesFactors     whether a quantised panel's scales are written out as floats first
//   sum()              adds a tile's products to its sums
#pragma once

#include "../runtime/operands.h"

constexpr int kMostRows = 8;
constexpr int kLanePanels = kPanel / kLanes;  // vectors across a panel

// Prefetches weights while a tile is multiplied. When the tile has reached some column, the bytes at
//     offset + column * pace / 256
// are fetched from each of its panels.
struct Lookahead {
  i64 offset;  // bytes from the start of a panel
  i64 pace;    // bytes to advance for each column, times 256
  i64 end;     // where a panel ends
  i64 skip;    // added past `end`, to reach the panels of the next tile

  INLINE i64 at_column(i64 column) const {
    const i64 at = offset + (column * pace >> 8);
    return at + (at >= end ? skip : 0);
  }

  template <int Bytes, int Panels>
  INLINE void fetch(const char* const (&panels)[Panels], i64 column) const {
    const i64 at = at_column(column);
    UNROLLED_FOR (int p = 0; p < Panels; p++)
      UNROLLED_FOR (int line = 0; line < Bytes; line += kLine) prefetch(panels[p], at + line);
  }
};

// While staged weights are multiplied, this prefetches some of the stored ones that are staged next.
struct Upcoming {
  const char* at;
  i64 pace;  // bytes for each eight columns

  // For so many columns, where eight have no more than `Lines` cache lines to be fetched.
  template <int Columns, int Lines>
  INLINE void fetch() {
    UNROLLED_FOR (int i = 0; i < Columns / 8; i++) {
      prefetch_bytes(at, 0, Lines * kLine);
      at = reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(at) + pace);
    }
  }
};

template <class Input>
struct Tile {
  const Input* x[kMostRows];
  float scales[kMostRows];  // multiplies each row's result, before the bias
  const char* weights;      // the first panel
  i64 panel_bytes;          // from one panel to the next
  i64 spacing;              // the same, in output columns
  i64 first;  // the input columns are those from this one to `depth`
  i64 depth;
  i64 width;  // output columns wanted, which may be fewer than the tile has
  const float* bias;
  float* out;
  i64 out_stride;
  bool accumulate;  // add to the output, and not to the bias
  Lookahead ahead;
  const char* stored;  // the first panel, if `weights` is a copy that was staged in the cache
  Upcoming upcoming;
  // The rest is for quantised weights.
  const Scheme* scheme;
  const float* factors;  // the first panel's scales and offsets; see packed.h
  i64 factor_stride;     // floats from one panel's factors to the next's

  // A tile that overhangs the matrix multiplies the last panel again, and drops the result.
  INLINE i64 panel(int index) const { return std::min<i64>(index, (width - 1) / kPanel); }
};

// A few rows are bound by memory, so they read as many streams as the registers have sums for.
constexpr int vectors_for(int rows, int vectors) {
  constexpr int kMostSums = kLanes == 16 ? 20 : 4 * kLanePanels;
  int panels = kStreams;
  while (panels > 1 && rows * panels * kLanePanels > kMostSums) panels /= 2;
  return std::max(vectors, panels * kLanePanels);
}

// Weights of type T, widened to float32 in registers.
template <class T>
struct Widened {
  using Input = float;
  static constexpr int kRows = kTileRows;
  static constexpr bool kStagesFactors = false;
  static constexpr int vectors(int rows) { return vectors_for(rows, kTileVectors); }

  static INLINE Vec column(const char* panel, i64 k, int offset, int lane) {
    const T* first = reinterpret_cast<const T*>(panel) + k * kPanel;
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Bits both = read<Bits>(first + offset / 2 * 2 * kPanel + 2 * lane);
      return Vec(offset % 2 ? both & 0xffff0000 : both << 16);
    } else {
      return load(first + offset * kPanel + lane);
    }
  }

  // `k` is even.
  template <int Columns, int Rows, int Vectors>
  static INLINE void add(Vec (&sums)[Rows][Vectors], const float* const* x, const char* const* panels,
                         i64 k) {
    UNROLLED_FOR (int c = 0; c < Columns; c++) {
      Vec w[Vectors];
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        w[v] = column(panels[v / kLanePanels], k, c, v % kLanePanels * kLanes);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Vec value = splat(x[r][k + c]);
        UNROLLED_FOR (int v = 0; v < Vectors; v++) add_product(sums[r][v], value, w[v]);
      }
    }
  }

  template <int Rows, int Vectors, int Panels>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Panels]) {
    const i64 depth = tile.depth;
    i64 k = tile.first;
    for (; k + 4 <= depth; k += 4) {
      tile.ahead.fetch<4 * kPanel * sizeof(T)>(panels, k);
      add<2>(sums, x, panels, k);
      compiler_barrier();
      add<2>(sums, x, panels, k + 2);
    }
    for (; k + 2 <= depth; k += 2) add<2>(sums, x, panels, k);
    if (k < depth) add<1>(sums, x, panels, k);
  }
};

// float32 weights that were decoded a moment ago, and so are in the cache.
struct Cached : Widened<float> {
  static constexpr int kRows = kCachedRows;
  static constexpr int vectors(int rows) { return vectors_for(rows, kCachedVectors); }

  template <int Rows, int Vectors, int Panels>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Panels]) {
    const i64 depth = tile.depth;
    i64 k = 0;
    for (; k + 2 <= depth; k += 2) add<2>(sums, x, panels, k);
    if (k < depth) add<1>(sums, x, panels, k);
  }
};

#ifdef SPECLOOM_PAIR_DOT
// bfloat16 on both sides. Inputs are padded with a zero to whole pairs, as weights are.
struct Bf16Dot {
  using Input = BFloat16;
  static constexpr int kRows = kTileRows;
  static constexpr bool kStagesFactors = false;
  static constexpr int vectors(int rows) { return vectors_for(rows, kTileVectors); }
  static_assert(kLanes == kPanel);

  // One cache line of padding keeps the rows of a tile from mapping to the same cache sets.
  static i64 inputs(i64 columns) { return round_up(columns, 32) + 32; }

  static void round(const float* from, i64 columns, Input* to) {
    convert(to, from, columns);
    to[columns] = BFloat16();
  }

  template <int Rows, int Vectors>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Vectors]) {
    for (i64 k = 0, depth = tile.depth; k < depth; k += 2) {
      tile.ahead.fetch<kLine>(panels, k);
      Bits w[Vectors];
      UNROLLED_FOR (int v = 0; v < Vectors; v++) w[v] = read<Bits>(panels[v] + k * (kLine / 2));
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Bits pair = splat_word(x[r] + k);
        UNROLLED_FOR (int v = 0; v < Vectors; v++) sums[r][v] = pair_dot(pair, w[v], sums[r][v]);
      }
    }
  }
};
#endif

template <class Format, int Rows>
OUTLINED void multiply_tile(const Tile<typename Format::Input>& tile) {
  constexpr int kVectors = Format::vectors(Rows);
  constexpr int kPanels = kVectors / kLanePanels;
  const typename Format::Input* x[Rows];
  const char* panels[kPanels];
  UNROLLED_FOR (int r = 0; r < Rows; r++) x[r] = tile.x[r];
  UNROLLED_FOR (int p = 0; p < kPanels; p++) panels[p] = tile.weights + tile.panel(p) * tile.panel_bytes;
  // The output is probably not in cache. Fetch it now, so that it has arrived when the sums are done.
  UNROLLED_FOR (int r = 0; r < Rows; r++)
    UNROLLED_FOR (int p = 0; p < kPanels; p++)
      prefetch(tile.out + r * tile.out_stride, p * tile.spacing * sizeof(float));

  Vec sums[Rows][kVectors];
  clear(sums);
  Format::sum(sums, tile, x, panels);

  float results[Rows][kVectors * kLanes];
  UNROLLED_FOR (int r = 0; r < Rows; r++)
    UNROLLED_FOR (int v = 0; v < kVectors; v++) store(results[r] + v * kLanes, sums[r][v]);
  for_vectors(tile.width, [&](i64 i, auto lanes) INLINED {
    const i64 column = kPanels > 1 ? i / kPanel * tile.spacing + i % kPanel : i;
    const Vec bias = tile.bias ? load(tile.bias + column, lanes) : Vec{};
    for (int r = 0; r < Rows; r++) {
      float* to = tile.out + r * tile.out_stride + column;
      store(to, load(results[r] + i) * tile.scales[r] + (tile.accumulate ? load(to, lanes) : bias), lanes);
    }
  });
}
