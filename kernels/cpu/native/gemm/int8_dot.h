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

// `Run` is the columns that have one activation scale. With `Floating`, a dot starts from the bits of a float
// whose last place is worth 1. It then ends as that float plus its sum, which spares converting it.
template <class Decoder, int Run, bool Floating = kDot == Dot::kUnsigned>
struct Int8Dot {
  static constexpr int kRun = Run;
  static_assert(sums_fit(Decoder::kCentre, Run));
  // Sums of 8-bit codes would not fit, so each input is multiplied as two digits of base 16.
  static constexpr bool kNibbles = Decoder::kCentre == 128 && kDot == Dot::kHalves;
  static constexpr int kDigits = kNibbles ? 2 : 1;
  // A signed dot takes 8-bit codes with the top bit flipped, which also centres them.
  static constexpr bool kFlipped = Decoder::kCentre == 128 && kDot == Dot::kSigned;
  static constexpr int kCentre = kFlipped ? 0 : Decoder::kCentre;

  static constexpr float kWhole = 0x1.8p23f;  // floats near this are whole numbers

  struct Digit {
    std::int8_t codes[kRun];
    std::uint32_t start;  // -centre * the sum of the codes: a dot that starts from it is centred
    float scale;          // the digit's part of a value is scale * code
  };

  struct Input {
    Digit digits[kDigits];
    float total;  // the sum of the values, which a weight's offset multiplies
  };

  static constexpr int kRows = Decoder::kCheap ? kDotRows : kMostRowsForCostlyCodes;
  static constexpr bool kStagesFactors = true;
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
    const float largest =
        reduce(Vec(sizes), [](Vec a, Vec b) INLINED { return Vec(Bits(a) > Bits(b) ? Bits(a) : Bits(b)); });
    const float inverse = 127 / std::max(largest, 1e-30f);
    const float scale = largest * (1.0f / 127);
    Vec codes[kDigits][kRun / kLanes];
    UNROLLED_FOR (int v = 0; v < kRun / kLanes; v++) {
      codes[0][v] = nearest(load(from + v * kLanes) * inverse);
      if constexpr (kNibbles) {
        codes[1][v] = nearest(codes[0][v] * (1.0f / 16));
        codes[0][v] -= 16 * codes[1][v];
      }
    }
    to.total = write_digit(codes[0], scale, to.digits[0]);
    if constexpr (kNibbles) to.total += write_digit(codes[1], 16 * scale, to.digits[1]);
  }

  static INLINE Vec nearest(Vec x) { return x + kWhole - kWhole; }

  // Returns the sum of its values.
  static INLINE float write_digit(const Vec (&codes)[kRun / kLanes], float scale, Digit& to) {
    Vec sums{};
    UNROLLED_FOR (int v = 0; v < kRun / kLanes; v++) {
      store(to.codes + v * kLanes, codes[v]);
      sums += codes[v];
    }
    // Add up the codes. Lane 0 gets the sum of columns 0 and 1 of every four, and lane 2 that of columns 2
    // and 3. Those are the columns that Dot::kHalves adds into the low and the high half of a lane.
    if constexpr (kLanes > 8) sums += swap_lanes<8>(sums);
    if constexpr (kLanes > 4) sums += swap_lanes<4>(sums);
    sums += swap_lanes<1>(sums);
    // -centre * sums, converted to integers as `store` converts them.
    const Bits starts = Bits(sums * -float(kCentre) + kWhole) - Bits(splat(kWhole));
    to.start = kDot == Dot::kHalves ? (starts[0] & 0xffff) | starts[2] << 16 : starts[0] + starts[2];
    if constexpr (Floating) to.start += Bits(splat(kWhole))[0];
    to.scale = scale;
    return scale * (sums[0] + sums[2]);
  }

  static INLINE Ints start_of(const Digit* digit) { return kFlipped ? Ints{} : Ints(splat_word(&digit->start)); }

  static INLINE Ints first_dots(const Digit* digit, Bits codes, Bits four) {
#ifdef SPECLOOM_HALVES_DOT
    if constexpr (kCentre == 0) return half_dots(codes, four);
#endif
    Ints dots = start_of(digit);
    add_dots(dots, codes, four);
    return dots;
  }

  template <int Rows, int Vectors, class Fetch>
  static INLINE void multiply_digits(Ints (&dots)[Rows][Vectors], const Digit* (&digits)[Rows], Fetch codes) {
#ifdef SPECLOOM_MATRIX_DOT
    if constexpr (Rows > 1) return multiply_pairs_of_rows(dots, digits, codes);
#endif
    UNROLLED_FOR (int step = 0; step < kRun / 4; step++) {
      Bits w[Vectors];
      UNROLLED_FOR (int v = 0; v < Vectors; v++) w[v] = codes(v, step);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Bits four = splat_word(digits[r]->codes + 4 * step);
        UNROLLED_FOR (int v = 0; v < Vectors; v++) {
          if (step == 0)
            dots[r][v] = first_dots(digits[r], w[v], four);
          else
            add_dots(dots[r][v], w[v], four);
        }
      }
    }
  }

#ifdef SPECLOOM_MATRIX_DOT
  // An odd last row is paired with itself.
  template <int Rows, int Vectors, class Fetch>
  static INLINE void multiply_pairs_of_rows(Ints (&dots)[Rows][Vectors], const Digit* (&digits)[Rows],
                                            Fetch codes) {
    constexpr int kPairs = (Rows + 1) / 2;
    Squares squares[kPairs][Vectors] = {};
    UNROLLED_FOR (int step = 0; step < kRun / 4; step += 2) {
      UNROLLED_FOR (int v = 0; v < Vectors; v++) {
        const Bits first = codes(v, step);
        const Bits second = codes(v, step + 1);
        UNROLLED_FOR (int p = 0; p < kPairs; p++)
          squares[p][v].add(first, second, digits[2 * p]->codes + 4 * step,
                            digits[std::min(2 * p + 1, Rows - 1)]->codes + 4 * step);
      }
    }
    UNROLLED_FOR (int r = 0; r < Rows; r++)
      UNROLLED_FOR (int v = 0; v < Vectors; v++) dots[r][v] = squares[r / 2][v].row(r % 2) + start_of(digits[r]);
  }
#endif

  static INLINE Vec times(Ints dots, Vec factor) {
    if constexpr (!Floating) return to_float(dots_total(dots)) * factor;
    factor = Vec(Bits(factor) & ~3u);  // its product with kWhole is then exact
    return multiply_add(Vec(dots), factor, -kWhole * factor);
  }

  // Adds one run to the sums. `codes(v, step, digit)` gives four columns of weights.
  template <int Rows, int Vectors, class Fetch>
  static INLINE void add_run(Vec (&sums)[Rows][Vectors], const Input* (&x)[Rows], i64 run,
                             const float* (&factors)[Vectors], bool offsets, Fetch codes) {
    constexpr bool kCrowded = kLanes == 8 && Rows * Vectors > 6;  // the dots need every register
    UNROLLED_FOR (int d = 0; d < kDigits; d++) {
      Ints dots[Rows][Vectors];
      if (d > 0 && Decoder::kCheap) compiler_barrier();  // costly codes are decoded only once
      const Digit* digits[Rows];
      UNROLLED_FOR (int r = 0; r < Rows; r++) digits[r] = &x[r][run].digits[d];
      multiply_digits(dots, digits, [&](int v, int step) INLINED {
        return codes(v, step, d) ^ (kFlipped ? 0x80808080 : 0);
      });
      if constexpr (kCrowded) keep_in_memory(sums);
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        const Vec scale = splat(digits[r]->scale);
        const Vec total = splat(x[r][run].total);
        UNROLLED_FOR (int v = 0; v < Vectors; v++) {
          const Vec sum = multiply_add(times(dots[r][v], load(factors[v])), scale, sums[r][v]);
          sums[r][v] = offsets && d == 0 ? multiply_add(total, load(factors[v] + kPanel), sum) : sum;
        }
      }
      if constexpr (kCrowded) keep_in_memory(sums);
    }
  }

  // The factors of each vector of a tile, as its runs go by.
  template <int Vectors>
  struct Factors {
    const float* of[Vectors];
    const i64 group;
    i64 left;  // columns of the current group

    INLINE explicit Factors(const Tile<Input>& tile) : group(tile.scheme->group), left(group) {
      const float* first = tile.factors;
      if (tile.first) {
        left -= tile.first % group;
        first += tile.first / group * kFactors;
      }
      UNROLLED_FOR (int v = 0; v < Vectors; v++)
        of[v] = first + panel_of(tile, v) * tile.factor_stride + v % kLanePanels * kLanes;
    }

    static INLINE i64 panel_of(const Tile<Input>& tile, int v) {
      return v < kLanePanels ? 0 : tile.panel(v / kLanePanels);
    }

    INLINE void advance() {
      left -= kRun;
      if (left) return;
      left = group;
      UNROLLED_FOR (int v = 0; v < Vectors; v++) of[v] += kFactors;
    }
  };

  template <int Rows, int Vectors, int Panels>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Panels]) {
    Factors<Vectors> factors(tile);
    const bool offsets = has_offsets(*tile.scheme);
    Decoder codes(*tile.scheme, tile.first / kCodeBlock);
    for (i64 k = tile.first, run = k / kRun; k < tile.depth; k += kCodeBlock, codes.advance()) {
      const i64 ahead = tile.ahead.at_column(k);
      UNROLLED_FOR (int first = 0; first < kCodeBlock / 4; first += kRun / 4, run++, factors.advance()) {
        add_run(sums, x, run, factors.of, false, [&](int v, int step, int digit) INLINED {
          // Memory delivers more if the prefetches are spread among the steps.
          const int part = kDigits * first + digit * kRun / 4 + step;
          if (v % kLanePanels == 0)
            prefetch_part<Decoder::kFetchedBytes, kDigits * kCodeBlock / 4>(panels[v / kLanePanels], ahead, part);
          return codes.four(panels[v / kLanePanels] + v % kLanePanels * 4 * kLanes, first + step);
        });
        if (!offsets) continue;
        UNROLLED_FOR (int v = 0; v < Vectors; v++) {
          const Vec offset = load(factors.of[v] + kPanel);
          UNROLLED_FOR (int r = 0; r < Rows; r++) add_product(sums[r][v], splat(x[r][run].total), offset);
        }
      }
    }
  }
};

// Codes that were unpacked to bytes a moment ago, and so are in the cache.
template <int Centre, int Run, bool Offsets>
struct StagedInt8Dot : Int8Dot<Integers<8, 32, Centre>, Run> {
  using Base = Int8Dot<Integers<8, 32, Centre>, Run>;
  using Input = typename Base::Input;
  static constexpr int vectors(int) { return kDotVectors; }

  template <int Rows, int Vectors, int Panels>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Panels]) {
    typename Base::template Factors<Vectors> factors(tile);
    Upcoming upcoming = tile.upcoming;
    for (i64 run = 0, runs = ceil_div(tile.depth, Run); run < runs; run++, factors.advance()) {
      upcoming.fetch<Run, 1>();
      Base::add_run(sums, x, run, factors.of, Offsets, [&](int v, int step, int) INLINED {
        return read<Bits>(panels[v / kLanePanels] + v % kLanePanels * 4 * kLanes + step * kWord);
      });
      UNROLLED_FOR (int p = 0; p < Panels; p++) panels[p] += Run / 4 * kWord;
    }
  }
};
#endif
