// The format that multiplies quantised weights as integers. Activations are rounded to 8 bits, with
// a scale for each run of 16 or 32 columns, and a run's products are summed exactly.
#pragma once

#include "packed.h"
#include "tile.h"

#ifdef SPECLOOM_BYTE_DOT
// Whether so many products of a decoder's centred codes can be summed. Dot::kHalves has 16 bits for each
// half.
constexpr bool sums_fit(int centre, int run) {
  return kDot != Dot::kHalves || centre == 128 || centre * run <= 512;
}

// `Run` is the columns that have one activation scale.
template <class Decoder, int Run>
struct Int8Dot {
  static constexpr int kRun = Run;
  static_assert(Decoder::kCentre > 0 && sums_fit(Decoder::kCentre, Run));
  // Sums of 8-bit codes would not fit, so each code is multiplied as two nibbles.
  static constexpr bool kNibbles = Decoder::kCentre == 128 && kDot == Dot::kHalves;
  // A signed dot takes 8-bit codes with the top bit flipped, which also centres them.
  static constexpr bool kFlipped = Decoder::kCentre == 128 && kDot == Dot::kSigned;
  static constexpr int kCentre = kNibbles ? 8 : kFlipped ? 0 : Decoder::kCentre;

  struct Input {
    std::int8_t codes[kRun];
    std::uint32_t start;  // -centre * the sum of the codes: a dot that starts from it is centred
    float scale;          // a value is scale * code
    float total;          // the sum of the values, which a weight's offset multiplies
  };

  static constexpr int kRows = Decoder::kCheap ? kDotRows : kMostRowsForCostlyCodes;
  static constexpr int vectors(int rows) { return rows <= 2 ? 4 : kDotVectors; }

  static i64 inputs(i64 columns) { return round_up(columns, kCodeBlock) / kRun; }

  static OUTLINED void round(const float* from, i64 columns, Input* to) {
    for (i64 first = 0; first < round_up(columns, kCodeBlock); first += kRun, to++) {
      if (first + kRun <= columns) {
        round_run(from + first, *to);
      } else {
        float padded[kRun] = {};
        if (first < columns) std::copy(from + first, from + columns, padded);
        round_run(padded, *to);
      }
    }
  }

  static INLINE void round_run(const float* from, Input& to) {
    // Magnitudes are compared as integers. A NaN is then the largest, and so reaches the result.
    Bits sizes{};
    UNROLLED_FOR (int i = 0; i < kRun; i += kLanes) {
      const Bits size = Bits(magnitude(load(from + i)));
      sizes = size > sizes ? size : sizes;
    }
    const float largest = reduce(Vec(sizes), [](Vec a, Vec b) INLINED { return Bits(a) > Bits(b) ? a : b; });
    const float inverse = 127 / std::max(largest, 1e-30f);
    Vec sums{};
    UNROLLED_FOR (int i = 0; i < kRun; i += kLanes) {
      const Vec shifted = load(from + i) * inverse + 0x1.8p23f;  // rounds to an integer in the low bits
      write(to.codes + i, __builtin_convertvector(Ints(shifted), Bytes));
      sums += shifted - 0x1.8p23f;
    }
    // Add up the codes. Lane 0 gets the sum of columns 0 and 1 of every four, and lane 2 that of columns 2
    // and 3. Those are the columns that Dot::kHalves adds into the low and the high half of a lane.
    if constexpr (kLanes > 8) sums += swap_lanes<8>(sums);
    if constexpr (kLanes > 4) sums += swap_lanes<4>(sums);
    sums += swap_lanes<1>(sums);
    // -centre * sums, converted to integers by the same trick.
    const Bits starts = Bits(sums * -float(kCentre) + 0x1.8p23f) - Bits(splat(0x1.8p23f));
    to.start = kDot == Dot::kHalves ? (starts[0] & 0xffff) | starts[2] << 16 : starts[0] + starts[2];
    to.scale = largest * (1.0f / 127);
    to.total = to.scale * (sums[0] + sums[2]);
  }

  // Adds one run to the sums. `codes(v, step)` gives four columns of weights.
  // `unit` multiplies their scale: it is 16 for high nibbles, and otherwise 1.
  template <int Rows, int Vectors, class Fetch>
  static INLINE void add_run(Vec (&sums)[Rows][Vectors], const Input* (&x)[Rows], i64 run,
                             const float* (&factors)[Vectors], bool centred, float unit, Fetch codes) {
    Ints dots[Rows][Vectors];
    UNROLLED_FOR (int r = 0; r < Rows; r++)
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        dots[r][v] = centred ? Ints(splat_word(&x[r][run].start)) : Ints{};
    UNROLLED_FOR (int step = 0; step < kRun / 4; step++) {
      Bits w[Vectors];
      UNROLLED_FOR (int v = 0; v < Vectors; v++) w[v] = codes(v, step);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Bits four = splat_word(x[r][run].codes + 4 * step);
        UNROLLED_FOR (int v = 0; v < Vectors; v++) add_dots(dots[r][v], w[v], four);
      }
    }
    UNROLLED_FOR (int v = 0; v < Vectors; v++) {
      const Vec scale = load(factors[v]) * unit;
      UNROLLED_FOR (int r = 0; r < Rows; r++)
        add_product(sums[r][v], to_float(dots_total(dots[r][v])) * x[r][run].scale, scale);
    }
  }

  template <int Rows, int Vectors, int Panels>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Panels]) {
    const float* factors[Vectors];
    UNROLLED_FOR (int v = 0; v < Vectors; v++)
      factors[v] = tile.factors + tile.panel(v / kLanePanels) * tile.factor_stride + v % kLanePanels * kLanes;
    const bool offsets = has_offsets(*tile.scheme);
    const i64 group = tile.scheme->group;
    i64 run = 0;
    i64 left = group;  // columns of the current group
    Decoder codes(*tile.scheme, 0);
    for (i64 k = 0; k < tile.depth; k += kCodeBlock, codes.advance()) {
      tile.ahead.template fetch<Decoder::kFetchedBytes>(panels, k);
      UNROLLED_FOR (int first = 0; first < kCodeBlock / 4; first += kRun / 4) {
        const auto four = [&](int v, int step) INLINED {
          return codes.four(panels[v / kLanePanels] + v % kLanePanels * 4 * kLanes, first + step);
        };
        if constexpr (kNibbles) {
          add_run(sums, x, run, factors, false, 1,
                  [&](int v, int i) INLINED { return four(v, i) & 0x0f0f0f0f; });
          compiler_barrier();
          add_run(sums, x, run, factors, true, 16,
                  [&](int v, int i) INLINED { return four(v, i) >> 4 & 0x0f0f0f0f; });
        } else {
          add_run(sums, x, run, factors, !kFlipped, 1,
                  [&](int v, int i) INLINED { return kFlipped ? four(v, i) ^ 0x80808080 : four(v, i); });
        }
        if (offsets) {
          UNROLLED_FOR (int v = 0; v < Vectors; v++) {
            const Vec offset = load(factors[v] + kPanel);
            UNROLLED_FOR (int r = 0; r < Rows; r++) add_product(sums[r][v], splat(x[r][run].total), offset);
          }
        }
        run++;
        left -= kRun;
        if (left == 0) {
          left = group;
          UNROLLED_FOR (int v = 0; v < Vectors; v++) factors[v] += kFactors;
        }
      }
    }
  }
};
#endif
