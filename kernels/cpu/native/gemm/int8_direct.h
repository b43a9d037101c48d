// The int8 format for one or two rows, which reads the scales where they are stored. With so few rows, writing
// them out as floats first would take a third of the time, and would interrupt the streams from memory.
//
// A reader of scales stands at one group of columns, and has:
//   fits(scheme)          whether the scheme's scales are stored its way
//   scale(panel)          the group's scale, but for the factor of its span
//   outer(panel, span)    that factor
//   kMinima               whether it also has minimum(panel) and outer_minimum(panel, span)
#pragma once

#include "int8_dot.h"

#ifdef SPECLOOM_VNNI
INLINE Vec float16_at(const char* part, std::size_t index) {
  return value_in<ScaleType::kFloat16>(word_from(part, index, 16), 0);
}

// A float16 for each group, as in Q8_0 and Q4_0.
struct Float16Scales {
  static constexpr bool kMinima = false;
  const Scheme& scheme;
  std::size_t group;

  static bool fits(const Scheme& s) {
    return s.scale_type == ScaleType::kFloat16 && s.outer == kNone && !has_offsets(s);
  }

  INLINE Vec scale(const char* panel) const { return float16_at(panel + scheme.scales, group); }
  INLINE Vec outer(const char*, i64) const { return splat(1); }
};

// A byte for each group and a float16 for each span, as in Q4_K and Q6_K.
template <bool Minima>
struct ByteScales {
  static constexpr bool kMinima = Minima;
  const Scheme& scheme;
  std::size_t group;

  static bool fits(const Scheme& s) {
    return s.scale_type == ScaleType::kInt8 && s.spanned && s.zeros == kNone && (s.minima != kNone) == Minima;
  }

  // A scale has a sign, so it goes to the top of its lane. The outer factor brings it down again.
  INLINE Vec scale(const char* panel) const { return byte_of<3>(panel + scheme.scales); }
  INLINE Vec outer(const char* panel, i64 span) const { return float16_at(panel + scheme.outer, span) * 0x1p-24f; }
  INLINE Vec minimum(const char* panel) const { return byte_of<0>(panel + scheme.minima); }
  INLINE Vec outer_minimum(const char* panel, i64 span) const { return float16_at(panel + scheme.outer_minima, span); }

  template <int Place>
  INLINE Vec byte_of(const char* part) const {
    const Bits first = (Bits(lane_numbers()) % 4 * 4 << 8 * Place) | (0x80808080 & ~(0xffu << 8 * Place));
    const Bits picks = first + (unsigned(group % 4) << 8 * Place);
    return to_float(Ints(look_up(read<Bits>(part + group / 4 * kWord), picks)));
  }
};

// With minima, codes count from the lowest, and so need no centre.
template <class Decoder, class Scales>
using DirectBase = Int8Dot<Integers<Decoder::kWidth, Decoder::kGroup, Scales::kMinima ? 0 : Decoder::kCentre>,
                           Decoder::kGroup, false>;

template <class Decoder, class Scales>
struct DirectInt8Dot : DirectBase<Decoder, Scales> {
  using Base = DirectBase<Decoder, Scales>;
  using Input = typename Base::Input;
  using Base::kRun;
  static constexpr int kRows = kMostRowsForDirectScales;
  static constexpr int kTogether = 4;  // panels whose dots are summed at once
  static constexpr bool kStagesFactors = false;
  static constexpr int vectors(int) { return kStreams; }

  static bool fits(const Scheme& scheme) { return scheme.group == kRun && Scales::fits(scheme); }

  template <int Rows, int Panels>
  static INLINE void sum(Vec (&sums)[Rows][Panels], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[Panels]) {
    const Scheme& scheme = *tile.scheme;
    Decoder codes(scheme, tile.first / kCodeBlock);
    Scales scales{scheme, std::size_t(tile.first / kRun)};
    for (i64 first = tile.first; first < tile.depth; first += kSpan) {
      Vec scaled[Rows][Panels];
      Vec lowered[Rows][Panels];
      clear(scaled);
      clear(lowered);
      for (i64 k = first, end = std::min(tile.depth, first + kSpan); k < end; k += kCodeBlock, codes.advance()) {
        Prefetches<Panels> ahead{panels, tile.ahead.at_column(k)};
        UNROLLED_FOR (int step = 0; step < kCodeBlock / 4; step += kRun / 4, scales.group++) {
          UNROLLED_FOR (int p = 0; p < Panels; p += kTogether) {
            const auto four = [&](int v, int more) INLINED {
              if (v == 0) compiler_barrier();  // a word that two steps use is read again, not spilled
              ahead.next();
              return codes.four(panels[p + v], step + more);
            };
            add_group(scaled, lowered, x, panels, p, scales, four);
          }
        }
      }
      UNROLLED_FOR (int p = 0; p < Panels; p++) {
        UNROLLED_FOR (int r = 0; r < Rows; r++) {
          sums[r][p] += scaled[r][p] * scales.outer(panels[p], first / kSpan);
          if constexpr (Scales::kMinima) sums[r][p] -= lowered[r][p] * scales.outer_minimum(panels[p], first / kSpan);
        }
      }
    }
  }

 private:
  // Spreads a block's prefetches over its reads, a line of each panel in turn. Memory delivers most that way.
  template <int Panels>
  struct Prefetches {
    const char* (&panels)[Panels];
    i64 offset;
    int reads = 0;

    INLINE void next() {
      constexpr int kLines = Decoder::kFetchedBytes / kLine;
      constexpr int kSteps = kCodeBlock / 4;
      UNROLLED_FOR (int i = reads * kLines / kSteps; i < (reads + 1) * kLines / kSteps; i++)
        prefetch(panels[i % Panels], offset + i / Panels * kLine);
      reads++;
    }
  };

  template <int Rows, int Panels, class Fetch>
  static INLINE void add_group(Vec (&scaled)[Rows][Panels], Vec (&lowered)[Rows][Panels], const Input* (&x)[Rows],
                               const char* (&panels)[Panels], int first, const Scales& scales, Fetch four) {
    Ints dots[Rows][kTogether];
    const typename Base::Digit* digits[Rows];
    UNROLLED_FOR (int r = 0; r < Rows; r++) digits[r] = x[r][scales.group].digits;
    Base::multiply_digits(dots, digits, four);
    UNROLLED_FOR (int v = 0, p = first; v < kTogether; v++, p++) {
      UNROLLED_FOR (int r = 0; r < Rows; r++) {
        add_product(scaled[r][p], to_float(dots[r][v]) * scales.scale(panels[p]), splat(digits[r]->scale));
        if constexpr (Scales::kMinima)
          add_product(lowered[r][p], scales.minimum(panels[p]), splat(x[r][scales.group].total));
      }
    }
  }
};
#endif
