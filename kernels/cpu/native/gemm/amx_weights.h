// Turning panels into AMX's right tiles, one tile at a time. A reader is made for some columns of one panel:
//   kPlanes                   1 if a weight is rounded to one bfloat16, or 2 if it is the sum of two
//   kTileBytes                the stored bytes of one tile
//   next(tile, plane_tiles)   writes the next tile, and that of the second plane so many tiles further on
//
// AMX can also multiply bytes. But the sums must then leave the tiles to be scaled after every run of 32
// columns, which measures no faster than AVX-512's byte dot product, and gains nothing from more rows.
#pragma once

#include "../simd/amx.h"
#include "packed.h"

// Reads a panel of 16-bit weights two columns at a time. Zeros stand for the columns past its end.
class ColumnPairs {
 public:
  static constexpr i64 kTileBytes = sizeof(AmxTile);

  ColumnPairs(const Weight& weight, const char* panel, const float*, i64 step)
      : from_(panel + step * kTileBytes), end_(panel + weight.panel_bytes) {}

 protected:
  // Calls body(row, from) for each pair of the next tile that exists. Returns how many do.
  template <class Body>
  INLINE int for_pairs(Body body) {
    const char* const from = std::exchange(from_, from_ + std::min(kTileBytes, i64(end_ - from_)));
    if (from_ - from == kTileBytes) {
      UNROLLED_FOR (int row = 0; row < kAmxRows; row++) body(row, from + row * kLine);
    } else {
      for (int row = 0; from + row * kLine < from_; row++) body(row, from + row * kLine);
    }
    return (from_ - from) / kLine;
  }

 private:
  const char* from_;
  const char* const end_;
};

// The layout is already a tile's, so this is needed only to pad the last one.
struct Bfloat16Tiles : ColumnPairs {
  using ColumnPairs::ColumnPairs;
  static constexpr int kPlanes = 1;

  INLINE void next(AmxTile* tile, i64) {
    const int rows =
        for_pairs([&](int row, const char* from) INLINED { tile->rows[row] = read<Bits>(from); });
    for (int row = rows; row < kAmxRows; row++) tile->rows[row] = Bits{};
  }
};

// A float16 has 11 significant bits, so it is exactly the sum of two bfloat16.
struct Float16Tiles : ColumnPairs {
  using ColumnPairs::ColumnPairs;
  static constexpr int kPlanes = 2;

  INLINE void next(AmxTile* tile, i64 plane_tiles) {
    AmxTile* const low = tile + plane_tiles;
    const int rows = for_pairs([&](int row, const char* from) INLINED {
      const Vec even = load(reinterpret_cast<const Float16*>(from));
      const Vec odd = load(reinterpret_cast<const Float16*>(from) + kPanel);
      const Bits high = right_row(even, odd);
      tile->rows[row] = high;
      // The differences have three bits, so cutting them short loses nothing.
      low->rows[row] = Bits(even - Vec(high << 16)) >> 16 | (Bits(odd - Vec(high & 0xffff0000)) & 0xffff0000);
    });
    for (int row = rows; row < kAmxRows; row++) tile->rows[row] = low->rows[row] = Bits{};
  }
};

// Quantised weights, each rounded to bfloat16.
//
// A row of a tile is rounded from two vectors: one for outputs 0 to 7, and one for outputs 8 to 15.
// In both, an output has two lanes, one for each column of the pair.
template <class Decoder>
class PackedTiles {
  static_assert(kCodeBlock == kAmxDepth);

 public:
  static constexpr int kPlanes = 1;
  static constexpr i64 kTileBytes = Decoder::kBlockBytes;

  PackedTiles(const Weight& weight, const char* panel, const float* factors, i64 step)
      : panel_(panel),
        decoder_(weight.scheme, step),
        levels_(weight.scheme.levels),
        group_(weight.scheme.group),
        factors_(factors + step * kCodeBlock / group_ * kFactors),
        left_(group_ - step * kCodeBlock % group_),
        has_offsets_(has_offsets(weight.scheme)) {}

  INLINE void next(AmxTile* tile, i64) {
    Bits fours[kCodeBlock / 4];
    UNROLLED_FOR (int step = 0; step < kCodeBlock / 4; step++) fours[step] = decoder_.four(panel_, step);
    decoder_.advance();
    Factors factors = next_factors();
    UNROLLED_FOR (int step = 0; step < kCodeBlock / 4; step++) {
      if (step == kCodeBlock / 8) left_ == group_ ? void(factors = next_factors()) : advance();
      UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
        Vec values[2];
        UNROLLED_FOR (int half = 0; half < 2; half++)
          values[half] =
              multiply_add(codes(fours[step], pair, half), factors.scales[half], factors.offsets[half]);
        tile->rows[2 * step + pair] = to_bfloat16(values[0], values[1]);
      }
    }
  }

 private:
  // A code under 128, put in the third byte of 128.0f, adds itself to that float. This spares a conversion.
  static constexpr float kBase = Decoder::kCentre % 128 ? 128 : 0;

  struct Factors {
    Vec scales[2];
    Vec offsets[2];
  };

  static INLINE Ints outputs_of(int half) { return (lane_numbers() >> 1) + half * kLanes / 2; }

  INLINE Vec codes(Bits four, int pair, int half) const {
    const auto in_byte = [&](int byte, Vec rest) INLINED {
      const Ints from = (4 * outputs_of(half) + 2 * pair + (lane_numbers() & 1)) << 8 * byte;
      const __mmask64 mask = 0x1111111111111111ull << byte;
      return Bits(_mm512_mask_permutexvar_epi8(__m512i(rest), mask, __m512i(from), __m512i(four)));
    };
    if constexpr (std::is_same_v<Decoder, E4m3>) return from_e4m3(in_byte(3, Vec{}));
    if constexpr (std::is_same_v<Decoder, FloatLevels>) return look_up_floats(levels_, in_byte(0, Vec{}));
    if constexpr (Decoder::kCentre == 128) return to_float(Ints(in_byte(0, Vec{})));
    return Vec(in_byte(2, splat(kBase)));
  }

  // Those of the next half of a block.
  INLINE Factors next_factors() {
    const Vec scale = load(factors_);
    const Vec offset = (has_offsets_ ? load(factors_ + kPanel) : Vec{}) - (Decoder::kCentre + kBase) * scale;
    Factors factors;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      factors.scales[half] = _mm512_permutexvar_ps(__m512i(outputs_of(half)), scale);
      factors.offsets[half] = _mm512_permutexvar_ps(__m512i(outputs_of(half)), offset);
    }
    advance();
    return factors;
  }

  INLINE void advance() {
    left_ -= kCodeBlock / 2;
    if (left_ > 0) return;
    left_ = group_;
    factors_ += kFactors;
  }

  const char* const panel_;
  Decoder decoder_;
  const char* const levels_;
  const i64 group_;
  const float* factors_;
  i64 left_;  // columns of the current group
  const bool has_offsets_;
};
