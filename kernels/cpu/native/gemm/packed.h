// Reading quantised panels. Every scheme is brought to the form
//     weight = scale * (code - centre) + offset
// where the code and its centre come from a decoder, and the two factors belong to a group of columns.
#pragma once

#include "decoders.h"
#include "tuning.h"

// Converts the top byte of each lane. Its bits are moved into a float32, whose exponent bias is 120 larger.
INLINE Vec from_e4m3(Bits x) { return Vec(Bits(Ints(x) >> 4) & 0x87f00000) * 0x1p120f; }

constexpr int bits_of(ScaleType type) {
  if (type == ScaleType::kFloat32) return 32;
  if (type == ScaleType::kUint4 || type == ScaleType::kOdd4) return 4;
  return type == ScaleType::kBfloat16 || type == ScaleType::kFloat16 ? 16 : 8;
}

// The value that starts at a bit of each lane.
template <ScaleType T>
INLINE Vec value_in(Bits word, int bit) {
  const Bits top = word << (32 - bits_of(T) - bit);
  if constexpr (T == ScaleType::kFloat32) return Vec(word);
  if constexpr (T == ScaleType::kBfloat16) return Vec(top & 0xffff0000);
  if constexpr (T == ScaleType::kFloat16) return from_float16(__builtin_convertvector(word >> bit, Shorts));
  if constexpr (T == ScaleType::kE4m3) return from_e4m3(top);
  if constexpr (T == ScaleType::kE8m0) return Vec(moved(word, bit, 23) & 0x7f800000);
  if constexpr (T == ScaleType::kUint4) return to_float(Ints(word >> bit & 15));
  if constexpr (T == ScaleType::kOdd4) return to_float(Ints((moved(word, bit, 1) & 30) | 1));
  return to_float(Ints(top) >> 24);
}

// The word with a part's value of `bits` bits at `index`, shifted so that this value is its lowest.
INLINE Bits word_from(const char* part, std::size_t index, int bits) {
  return read<Bits>(part + index * bits / 32 * kWord) >> unsigned(index * bits % 32);
}

// Value `first + j` of a part, where `first` is a multiple of four.
template <ScaleType T>
INLINE Vec value_at(const char* part, std::size_t first, int j) {
  constexpr int kBits = bits_of(T);
  if constexpr (kBits == 4) return value_in<T>(word_from(part, first, kBits), j * kBits);
  return value_in<T>(read<Bits>(part + first * kBits / 32 * kWord + j * kBits / 32 * kWord), j * kBits % 32);
}

constexpr int kFactors = 2 * kPanel;  // floats for each group: the rows' scales, then their offsets

inline bool has_offsets(const Scheme& scheme) { return scheme.zeros != kNone || scheme.minima != kNone; }
inline i64 group_count(const Weight& w) { return ceil_div(round_up(w.columns, kCodeBlock), w.scheme.group); }
inline i64 factor_floats(const Weight& w) {
  return is_packed(w) ? round_up(group_count(w), 4) * kFactors : 0;
}

// Memory would lie idle while the factors are read, so these bytes of the codes are prefetched meanwhile.
inline i64 head_start(const Weight& w) {
  return std::min(group_count(w) * kHeadStartPerGroup, w.panel_bytes / 4);
}

// Takes four groups at a time, so that the shifts are constants. Where fewer than four are left, the surplus
// reads the bytes of the next part, and is never used.
template <ScaleType T>
OUTLINED void read_factors_of(const Weight& weight, const char* panel, Range columns, float centre,
                              float* factors) {
  constexpr int kBits = bits_of(T);
  const Scheme s = weight.scheme;
  const i64 groups = group_count(weight);
  const i64 pace = head_start(weight) / (ceil_div(groups, 4) * (kPanel / kLanes));
  const i64 first = columns.begin / s.group / 4 * 4;
  const i64 end = ceil_div(round_up(columns.end, kCodeBlock), s.group);
  i64 ahead = s.codes + (weight.panel_bytes - s.codes) * first / groups + kTileAhead;
  for (int lane = 0; lane < kPanel; lane += kLanes, panel += 4 * kLanes) {
    const Vec unit = splat(s.unit);
    Vec outer = unit;
    Vec outer_minima{};
    if (s.outer != kNone && !s.spanned) outer *= read<Vec>(panel + s.outer);
    for (i64 group = first; group < end; group += 4, ahead += pace) {
      prefetch_bytes(panel, ahead, pace);
      if (const std::size_t column = group * s.group; s.spanned && column % kSpan == 0) {
        const auto of_span = [&](i64 part) INLINED {
          return value_in<ScaleType::kFloat16>(word_from(panel + part, column / kSpan, 16), 0);
        };
        outer = unit * of_span(s.outer);
        if (s.minima != kNone) outer_minima = of_span(s.outer_minima);
      }
      // Three surplus words could lie past the end of a short row.
      const auto value = [&](i64 part, int j) INLINED {
        return kBits < 32 || group + j < groups ? value_at<T>(panel + part, group, j) : Vec{};
      };
      float* to = factors + group * kFactors + lane;
      Vec scales[4];
      UNROLLED_FOR (int j = 0; j < 4; j++) scales[j] = outer * value(s.scales, j);
      const auto put_offsets = [&](auto taken) INLINED {
        Vec offsets[4];
        UNROLLED_FOR (int j = 0; j < 4; j++) offsets[j] = centre * scales[j] - taken(j);
        UNROLLED_FOR (int j = 0; j < 4; j++) store(to + j * kFactors + kPanel, offsets[j]);
      };
      const auto byte = [&](i64 part, int j) INLINED {
        return to_float(Ints(read<Bits>(panel + part + group * kPanel) >> 8 * j & 0xff));
      };
      if (s.zeros != kNone) {
        put_offsets([&](int j) INLINED { return byte(s.zeros, j) * scales[j]; });
      } else if (s.minima != kNone && kBits >= 16 && !s.spanned) {
        put_offsets([&](int j) INLINED { return value(s.minima, j); });
      } else if (s.minima != kNone) {
        put_offsets([&](int j) INLINED {
          const char* part = panel + s.minima;
          return outer_minima *
                 (kBits == 4 ? value_at<ScaleType::kUint4>(part, group, j) : byte(s.minima, j));
        });
      }
      UNROLLED_FOR (int j = 0; j < 4; j++) store(to + j * kFactors, scales[j]);
    }
  }
}

// The scale of each group in these columns of a panel, and its offset if the scheme has those.
// An offset is for centred codes, unless `centred` is false.
inline void read_factors(const Weight& weight, const char* panel, Range columns, float* factors,
                         bool centred = true) {
  float centre = 0;
  if (centred) with_decoder(weight.scheme, [&](auto tag) { centre = decltype(tag)::Is::kCentre; });
  with_constant<kScaleTypeCount>(i64(weight.scheme.scale_type) + 1, [&](auto number) {
    read_factors_of<ScaleType(number() - 1)>(weight, panel, columns, centre, factors);
  });
}

// A panel's codes, laid out as 8-bit ones are. They are moved to `Centre`, unless that is 0.
template <class Decoder, int Centre>
OUTLINED void unpack_codes(const Weight& weight, const char* panel, const float*, char* out) {
  static_assert(Centre == 0 || Centre >= Decoder::kCentre);
  constexpr int kSteps = kCodeBlock / 4;
  Decoder codes(weight.scheme, 0);
  constexpr unsigned kShift = Centre ? (Centre - Decoder::kCentre) * kEachByte : 0;
  const i64 blocks = ceil_div(weight.columns, kCodeBlock);
  const i64 pace = weight.panel_bytes / blocks;  // which reaches the next panel's scales too
  i64 ahead = weight.scheme.codes + kDecodeAhead;
  for (i64 block = 0; block < blocks; block++, codes.advance(), out += kSteps * kWord, ahead += pace) {
    prefetch_bytes(panel, ahead, Decoder::kFetchedBytes);
    for (int lane = 0; lane < kWord; lane += 4 * kLanes) {
      Bits fours[kSteps];  // all before any store, after which the compiler would load and gather again
      UNROLLED_FOR (int step = 0; step < kSteps; step++) fours[step] = codes.four(panel + lane, step);
      UNROLLED_FOR (int step = 0; step < kSteps; step++)
        write(out + step * kWord + lane, fours[step] + kShift);
    }
  }
}

template <class Decoder>
OUTLINED void decode_codes(const Scheme& scheme, const char* panel, const float* factors, Range columns,
                           float* out) {
  Decoder codes(scheme, columns.begin / kCodeBlock);
  const i64 group = scheme.group;
  const bool offsets = has_offsets(scheme);
  i64 left = group - columns.begin % group;  // columns of the current group
  factors += columns.begin / group * kFactors;
  for (i64 column = columns.begin; column < columns.end; column += kCodeBlock, codes.advance()) {
    prefetch_bytes(panel + scheme.codes, column / kCodeBlock * codes.kBlockBytes + kDecodeAhead,
                   codes.kBlockBytes);
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Vec scale = load(factors + lane);
        const Vec offset = (offsets ? load(factors + kPanel + lane) : Vec{}) - float(codes.kCentre) * scale;
        Bits fours[4];
        UNROLLED_FOR (int step = 0; step < 4; step++)
          fours[step] = codes.four(panel + 4 * lane, 4 * half + step);
        UNROLLED_FOR (int index = 0; index < 16; index++) {
          const Bits four = fours[index / 4];
          const int j = index % 4;
          Vec value;
          if constexpr (std::is_same_v<Decoder, E4m3>) {
            value = from_e4m3(four << (24 - 8 * j)) * scale;
          } else if constexpr (std::is_same_v<Decoder, FloatLevels>) {
            value = look_up_floats(scheme.levels, four >> 8 * j) * scale;
          } else {
            // A byte is masked but not shifted down. Dividing its scale instead saves an instruction.
            const Vec byte = to_float(Ints(j == 3 ? four >> 24 : four & 0xff << 8 * j));
            value = multiply_add(byte, scale * (1.0f / (1 << j % 3 * 8)), offset);
          }
          store(out + index * kPanel + lane, value);
        }
      }
      out += 16 * kPanel;
      left -= 16;
      if (left == 0) {
        left = group;
        factors += kFactors;
      }
    }
  }
}

// Whole blocks of a quantised panel as float32, [columns, kPanel].
inline void decode_panel(const Weight& weight, const char* panel, const float* factors, Range columns,
                         float* out) {
  with_decoder(weight.scheme, [&](auto tag) {
    decode_codes<typename decltype(tag)::Is>(weight.scheme, panel, factors, columns, out);
  });
}
