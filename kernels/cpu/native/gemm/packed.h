// Reading quantised panels. A panel is its rows' 32-bit words, transposed, so each load gives one
// word of many rows. Every scheme is brought to the form
//     weight = scale * (code - centre) + offset
// where the centre is a constant of the code, and the two factors belong to a group of columns.
#pragma once

#include "../runtime/operands.h"
#include "tuning.h"

constexpr int kWord = 4 * kPanel;  // bytes of a panel for each word of its rows

template <Code C>
struct Codes {
  static constexpr int kBits = C == Code::kInt5                       ? 5
                               : C == Code::kInt6                     ? 6
                               : C == Code::kInt8 || C == Code::kE4m3 ? 8
                                                                      : 4;
  static constexpr int kBlockBytes = kBits * kWord;
  static constexpr int kCentre = C == Code::kE4m3 ? 0 : C == Code::kE2m1 ? 12 : 1 << (kBits - 1);

  // Columns 4 * step to 4 * step + 3 of a block, a byte each.
  // An e2m1 code becomes the integer 2 * value + kCentre, and read_factors_of() halves its scale to match.
  static INLINE Bits four(const char* block, int step) {
    if constexpr (kBits == 8) return read<Bits>(block + step * kWord);
    const Bits low = read<Bits>(block + step % 4 * kWord) >> step / 4 * 4 & 0x0f0f0f0f;
    if constexpr (C == Code::kE2m1) {
      static constexpr std::uint8_t kHalves[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
      return look_up(kHalves, low);
    } else if constexpr (kBits > 4 && kBits < 8) {
      const int bit = step * (kBits - 4);
      const Bits high = read<Bits>(block + (4 + bit / 8) * kWord);
      const Bits placed = bit % 8 <= 4 ? high << (4 - bit % 8) : high >> (bit % 8 - 4);
      return low | (placed & (kBits == 5 ? 0x10101010 : 0x30303030));
    }
    return low;
  }
};

// Calls body(Codes<code>()), for any code but kNone.
template <class Body>
INLINE void with_codes(Code code, Body body) {
  with_constant<kCodeCount - 1>(i64(code), [&](auto number) { body(Codes<Code(number())>()); });
}

// Converts the top byte of each lane. Its bits are moved into a float32, whose exponent bias is 120 larger.
INLINE Vec from_e4m3(Bits x) { return Vec(Bits(Ints(x) >> 4) & 0x87f00000) * 0x1p120f; }

constexpr int bytes_of(ScaleType type) {
  if (type == ScaleType::kFloat32) return 4;
  return type == ScaleType::kBfloat16 || type == ScaleType::kFloat16 ? 2 : 1;
}

// Value `index` of a part of a panel, such as its scales.
template <ScaleType T>
INLINE Vec value_at(const char* part, i64 index) {
  constexpr int kEach = 4 / bytes_of(T);  // values in a word
  const Bits word = read<Bits>(part + index / kEach * kWord);
  const Bits top = word << (kEach - 1 - index % kEach) * 32 / kEach;
  if constexpr (T == ScaleType::kFloat32) return Vec(word);
  if constexpr (T == ScaleType::kBfloat16) return Vec(top & 0xffff0000);
  if constexpr (T == ScaleType::kFloat16)
    return from_float16(__builtin_convertvector(word >> index % 2 * 16, Shorts));
  if constexpr (T == ScaleType::kE4m3) return from_e4m3(top);
  if constexpr (T == ScaleType::kE8m0) return Vec(top >> 24 << 23);
  return to_float(Ints(top) >> 24);
}

constexpr int kFactors = 2 * kPanel;  // floats for each group: the rows' scales, then their offsets

inline bool has_offsets(const Scheme& scheme) { return scheme.zeros != kNone || scheme.minima != kNone; }
inline i64 group_count(const Weight& w) { return ceil_div(round_up(w.columns, kCodeBlock), w.scheme.group); }
inline i64 factor_floats(const Weight& w) {
  return is_packed(w) ? round_up(group_count(w), 4) * kFactors : 0;
}

// Takes four groups at a time, so that the shifts are constants. Where fewer than four are left, the surplus
// reads the bytes of the next part, and is never used.
template <ScaleType T>
OUTLINED void read_factors_of(const Weight& weight, const char* panel, float centre, float* factors) {
  const Scheme s = weight.scheme;
  const i64 groups = group_count(weight);
  for (int lane = 0; lane < kPanel; lane += kLanes, panel += 4 * kLanes) {
    Vec outer = splat(s.code == Code::kE2m1 ? 0.5f : 1.0f);
    Vec outer_minima{};
    const Vec unit = outer;
    if (s.outer != kNone && !s.spanned) outer *= value_at<ScaleType::kFloat32>(panel + s.outer, 0);
    for (i64 group = 0; group < groups; group += 4) {
      if (const std::size_t column = group * s.group; s.spanned && column % kSpan == 0) {
        outer = unit * value_at<ScaleType::kFloat16>(panel + s.outer, column / kSpan);
        if (s.minima != kNone)
          outer_minima = value_at<ScaleType::kFloat16>(panel + s.outer_minima, column / kSpan);
      }
      constexpr int kBytes = bytes_of(T);
      float* to = factors + group * kFactors + lane;
      Vec scales[4];
      UNROLLED_FOR (int j = 0; j < 4; j++) {
        scales[j] = outer * value_at<T>(panel + s.scales + group * kBytes * kPanel, j);
        store(to + j * kFactors, scales[j]);
      }
      if (!has_offsets(s)) continue;
      const Bits bytes = read<Bits>(panel + std::max(s.zeros, s.minima) + group * kPanel);
      UNROLLED_FOR (int j = 0; j < 4; j++) {
        const Vec byte = to_float(Ints(bytes >> 8 * j & 0xff));
        store(to + j * kFactors + kPanel,
              centre * scales[j] - byte * (s.zeros != kNone ? scales[j] : outer_minima));
      }
    }
  }
}

// The scale of each group of a panel, and its offset if the scheme has those.
inline void read_factors(const Weight& weight, const char* panel, float* factors) {
  float centre = 0;
  with_codes(weight.scheme.code, [&](auto codes) { centre = codes.kCentre; });
  with_constant<kScaleTypeCount>(i64(weight.scheme.scale_type) + 1, [&](auto number) {
    read_factors_of<ScaleType(number() - 1)>(weight, panel, centre, factors);
  });
}

template <Code C>
OUTLINED void decode_codes(Codes<C> codes, const Scheme& scheme, const char* panel, const float* factors,
                           Range columns, float* out) {
  const char* block = panel + scheme.codes + columns.begin / kCodeBlock * codes.kBlockBytes;
  const i64 group = scheme.group;
  const bool offsets = has_offsets(scheme);
  i64 left = group - columns.begin % group;  // columns of the current group
  factors += columns.begin / group * kFactors;
  for (i64 column = columns.begin; column < columns.end; column += kCodeBlock, block += codes.kBlockBytes) {
    prefetch_bytes(block, kDecodeAhead, codes.kBlockBytes);
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Vec scale = load(factors + lane);
        const Vec offset = (offsets ? load(factors + kPanel + lane) : Vec{}) - float(codes.kCentre) * scale;
        UNROLLED_FOR (int step = 0; step < 4; step++) {
          const Bits four = codes.four(block + 4 * lane, 4 * half + step);
          UNROLLED_FOR (int j = 0; j < 4; j++) {
            // A byte is masked but not shifted down. Dividing its scale instead saves an instruction.
            const Vec byte = to_float(Ints(j == 3 ? four >> 24 : four & 0xff << 8 * j));
            const Vec value = C == Code::kE4m3
                                  ? from_e4m3(four << (24 - 8 * j)) * scale
                                  : multiply_add(byte, scale * (1.0f / (1 << j % 3 * 8)), offset);
            store(out + (4 * step + j) * kPanel + lane, value);
          }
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
  with_codes(weight.scheme.code,
             [&](auto codes) { decode_codes(codes, weight.scheme, panel, factors, columns, out); });
}
