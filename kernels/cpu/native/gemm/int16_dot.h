// The format that multiplies as 16-bit integers, where those are faster than float32 and bytes cannot serve.
// Both sides are rounded, with a scale for each piece of 256 columns, and a piece's products are summed exactly.
#pragma once

#include "packed.h"
#include "tile.h"

#ifdef SPECLOOM_INT16_DOT
struct Int16Dot {
  static constexpr int kPiece = 256;
  static constexpr int kLargestWeight = 4096;
  // The magnitudes of a piece's inputs add up to this at most, so that no sum can leave 32 bits.
  static constexpr int kInputTotal = (1 << 19) - kPiece;

  struct Input {
    std::int16_t codes[kPiece];
    float scale;
  };

  static constexpr int kRows = kTileRows;
  static constexpr bool kStagesFactors = true;
  static constexpr int vectors(int) { return kLanePanels; }

  static i64 inputs(i64 columns) { return ceil_div(columns, kPiece); }

  // For each piece, a staged panel has its rows' scales, and then a word for each pair of columns.
  static i64 staged_bytes(i64 columns) {
    return (inputs(columns) + round_up(columns, kCodeBlock) / 2) * kWord;
  }

  static OUTLINED void round(const float* from, i64 columns, Input* to) {
    for (i64 first = 0; first < columns; first += kPiece, from += kPiece, to++) {
      const i64 count = std::min<i64>(kPiece, columns - first);
      Vec totals{};
      Vec largest{};
      for_vectors(count, [&](i64 i, auto lanes) INLINED {
        const Vec size = magnitude(load(from + i, lanes));
        totals += size * (1.0f / kInputTotal);
        largest = at_least(largest, size);
      });
      const float least = std::max(lane_sum(totals), lane_max(largest) / 32767);  // NaN if the sum is
      const Vec power = Vec(Bits(at_least(splat(least), splat(1e-36f))) & 0x7f800000);
      to->scale = 2 * power[0];
      const float inverse = 1 / to->scale;
      std::fill(to->codes + count, to->codes + round_up(count, kCodeBlock), 0);
      for_vectors(count, [&](i64 i, auto lanes) INLINED {
        write(to->codes + i, __builtin_convertvector(whole(load(from + i, lanes) * inverse), Shorts), lanes);
      });
    }
  }

  // The nearest integer, in the low half of each lane.
  static INLINE Bits whole(Vec x) { return Bits(x + 0x1.8p23f); }

  // A scale is a power of two, so weights within a sixteenth of their piece's largest stay exact.
  static OUTLINED void stage_bfloat16(const Weight& weight, const char* panel, const float*, char* out) {
    for (i64 first = 0; first < weight.columns; first += kPiece) {
      const i64 pairs = ceil_div(std::min<i64>(kPiece, weight.columns - first), 2);
      Bits largest[kLanePanels] = {};
      for (i64 pair = 0; pair < pairs; pair++) {
        prefetch(panel, pair * kWord + kDecodeAhead);
        UNROLLED_FOR (int v = 0; v < kLanePanels; v++)
          largest[v] = larger_halves(largest[v], read<Bits>(panel + pair * kWord + v * sizeof(Bits)) & 0x7f807f80);
      }
      Vec inverses[kLanePanels];
      UNROLLED_FOR (int v = 0; v < kLanePanels; v++) {
        const Vec power = Vec(larger_halves(largest[v], largest[v] << 16) & 0x7f800000);
        const Vec scale = at_least(power, splat(0x1p-100f)) * (2.0f / kLargestWeight);
        write(out + v * sizeof(Vec), scale);
        inverses[v] = 1.0f / scale;
      }
      out += kWord;
      for (i64 pair = 0; pair < pairs; pair++, panel += kWord, out += kWord) {
        UNROLLED_FOR (int v = 0; v < kLanePanels; v++) {
          const Bits both = read<Bits>(panel + v * sizeof(Bits));
          const Bits low = whole(Vec(both << 16) * inverses[v]);
          const Bits high = whole(Vec(both & 0xffff0000) * inverses[v]) << 16;
          write(out + v * sizeof(Bits), join_halves(low, high));
        }
      }
      std::fill_n(out, (round_up(pairs, kCodeBlock / 2) - pairs) * kWord, 0);
    }
  }

  // For codes of a whole byte, with no offsets. A group's scale becomes a fraction of the piece's largest.
  template <class Decoder>
  static OUTLINED void stage_codes(const Weight& weight, const char* panel, const float* factors, char* out) {
    static_assert(Decoder::kCentre == 128);
    constexpr int kSteps = Decoder::kGroup / 4;
    const i64 group = weight.scheme.group;
    const i64 columns = round_up(weight.columns, kCodeBlock);
    const i64 pace = weight.panel_bytes / (columns / kCodeBlock);
    Decoder codes(weight.scheme, 0);
    i64 left = group;  // columns of the current group
    i64 ahead = weight.scheme.codes + kDecodeAhead;
    for (i64 first = 0; first < columns; first += kPiece) {
      const i64 count = std::min<i64>(kPiece, columns - first);
      const i64 groups = ceil_div(count + group - left, group);
      Vec inverses[kLanePanels];
      UNROLLED_FOR (int v = 0; v < kLanePanels; v++) {
        const Vec largest = largest_scale(factors + v * kLanes, groups);
        write(out + v * sizeof(Vec), largest * (128.0f / kLargestWeight));
        inverses[v] = float(kLargestWeight) / largest;
      }
      out += kWord;
      for (i64 column = 0; column < count; column += kCodeBlock, codes.advance(), ahead += pace) {
        prefetch_bytes(panel, ahead, Decoder::kFetchedBytes);
        UNROLLED_FOR (int begin = 0; begin < kCodeBlock / 4; begin += kSteps) {
          Bits fractions[kLanePanels];
          UNROLLED_FOR (int v = 0; v < kLanePanels; v++) {
            const Bits fraction = whole(load(factors + v * kLanes) * inverses[v]);
            fractions[v] = join_halves(fraction, fraction << 16);
          }
          // Stores miss the first-level cache, so each line is written whole.
          UNROLLED_FOR (int step = begin; step < begin + kSteps; step += 2) {
            Bits fours[2][kLanePanels];  // all before any store, after which the compiler would load again
            UNROLLED_FOR (int s = 0; s < 2; s++)
              UNROLLED_FOR (int v = 0; v < kLanePanels; v++)
                fours[s][v] = codes.four(panel + v * sizeof(Bits), step + s) ^ 128 * kEachByte;
            UNROLLED_FOR (int pair = 0; pair < 4; pair++, out += kWord)
              UNROLLED_FOR (int v = 0; v < kLanePanels; v++)
                write(out + v * sizeof(Bits), scale_byte_pair(fours[pair / 2][v], pair % 2, fractions[v]));
          }
          left -= Decoder::kGroup;
          if (left == 0) {
            left = group;
            factors += kFactors;
          }
        }
      }
    }
  }

  static INLINE Vec largest_scale(const float* factors, i64 groups) {
    Bits largest = Bits(splat(1e-30f));  // as integers, so that a NaN is the largest
    for (i64 group = 0; group < groups; group++) {
      const Bits size = Bits(magnitude(load(factors + group * kFactors)));
      largest = size > largest ? size : largest;
    }
    return Vec(largest);
  }

  template <int Rows, int Vectors>
  static INLINE void sum(Vec (&sums)[Rows][Vectors], const Tile<Input>& tile, const Input* (&x)[Rows],
                         const char* (&panels)[1]) {
    const char* weights = panels[0];
    Upcoming upcoming = tile.upcoming;
    for (i64 first = 0, piece = 0; first < tile.depth; first += kPiece, piece++) {
      const i64 count = round_up(std::min<i64>(kPiece, tile.depth - first), kCodeBlock);
      const char* const scales = weights;
      weights += kWord;
      Ints dots[Rows][Vectors];
      UNROLLED_FOR (int r = 0; r < Rows; r++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++) dots[r][v] = Ints{};
      for (i64 k = 0; k < count; k += 8) {
        upcoming.fetch<8, 2>();
        UNROLLED_FOR (int pair = 0; pair < 4; pair++, weights += kWord) {
          const Bits w[] = {read<Bits>(weights), read<Bits>(weights + sizeof(Bits))};
          UNROLLED_FOR (int r = 0; r < Rows; r++)
            add_pair_dots(dots[r], w, splat_word(x[r][piece].codes + k + 2 * pair));
        }
      }
      compiler_barrier();
      UNROLLED_FOR (int r = 0; r < Rows; r++)
        UNROLLED_FOR (int v = 0; v < Vectors; v++)
          sums[r][v] += to_float(dots[r][v]) * x[r][piece].scale * read<Vec>(scales + v * sizeof(Vec));
      keep_in_memory(sums);
    }
  }
};
#endif
