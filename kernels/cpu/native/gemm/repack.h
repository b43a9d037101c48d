// Converts GGUF's quantised blocks to packed rows, in one pass.
// engine/gguf/blocks.py does the same with numpy, and explains the formats.
#pragma once

#include <cstring>

#include "../simd/vector.h"

namespace repack {

using u8 = std::uint8_t;
using u32 = std::uint32_t;
typedef u32 Quad __attribute__((vector_size(16)));

constexpr u32 kEachByte = 0x01010101;

struct Row {
  u8* outer;
  u8* outer_minima;
  u8* scales;
  u8* minima;
  u8* codes;
};

template <class T>
INLINE T get(const u8* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void put(u8*& to, T value) {
  std::memcpy(to, &value, sizeof value);
  to += sizeof value;
}

INLINE void copy_half(u8*& to, const u8* from) { put(to, get<std::uint16_t>(from)); }

// The low or the high halves of 32 bytes, as the 16 bytes of a block.
INLINE Quad nibbles(const u8* from, bool high) {
  const Quad first = get<Quad>(from);
  const Quad second = get<Quad>(from + 16);
  constexpr u32 kLow = 0x0f * kEachByte;
  return high ? (first >> 4 & kLow) | (second & ~kLow) : (first & kLow) | (second & kLow) << 4;
}

// In each byte, swaps the odd fields of `first` with the even fields of `second`. A field has kWidth bits.
template <int kWidth, class T>
INLINE void exchange(T& first, T& second) {
  const T difference = (first >> kWidth ^ second) & 0xff / ((1 << kWidth) + 1) * kEachByte;
  second ^= difference;
  first ^= difference << kWidth;
}

INLINE void span_scales(const u8* block, Row& row) {
  copy_half(row.outer, block);
  copy_half(row.outer_minima, block + 2);
  const auto widen = [](u8*& to, u32 first, u32 low) {
    put(to, first & 0x3f * kEachByte);
    put(to, (low & 0x0f * kEachByte) | (first >> 2 & 0x30 * kEachByte));
  };
  widen(row.scales, get<u32>(block + 4), get<u32>(block + 12));
  widen(row.minima, get<u32>(block + 8), get<u32>(block + 12) >> 4);
}

INLINE void q8_0(const u8* block, Row& row) {
  copy_half(row.scales, block);
  put(row.codes, get<Quad>(block + 2) ^ 0x80 * kEachByte);
  put(row.codes, get<Quad>(block + 18) ^ 0x80 * kEachByte);
}

INLINE void q4_0(const u8* block, Row& row) {
  copy_half(row.scales, block);
  put(row.codes, get<Quad>(block + 2));
}

INLINE void q5_0(const u8* block, Row& row) {
  copy_half(row.scales, block);
  put(row.codes, get<Quad>(block + 6));
  // Bit 4 s + j goes to 8 j + s. Each step swaps two bits of the index.
  u32 bits = get<u32>(block + 2);
  const auto swap = [&](u32 mask, int distance) {
    const u32 difference = (bits >> distance ^ bits) & mask;
    bits ^= difference | difference << distance;
  };
  swap(0x0a0a0a0a, 3);
  swap(0x00cc00cc, 6);
  swap(0x0000f0f0, 12);
  swap(0x0000ff00, 8);
  put(row.codes, bits);
}

INLINE void q4_k(const u8* block, Row& row) {
  span_scales(block, row);
  UNROLLED_FOR (int b = 0; b < 8; b++) put(row.codes, nibbles(block + 16 + b / 2 * 32, b % 2));
}

INLINE void q5_k(const u8* block, Row& row) {
  span_scales(block, row);
  Quad halves[2] = {get<Quad>(block + 16), get<Quad>(block + 32)};
  exchange<4>(halves[0], halves[1]);
  UNROLLED_FOR (int half = 0; half < 2; half++) {
    u32 high[4] = {halves[half][0], halves[half][1], halves[half][2], halves[half][3]};
    exchange<2>(high[0], high[2]);
    exchange<2>(high[1], high[3]);
    exchange<1>(high[0], high[1]);
    exchange<1>(high[2], high[3]);
    UNROLLED_FOR (int b = 0; b < 4; b++) {
      put(row.codes, nibbles(block + 48 + half * 64 + b / 2 * 32, b % 2));
      put(row.codes, high[b]);
    }
  }
}

INLINE void q6_k(const u8* block, Row& row) {
  copy_half(row.outer, block + 208);
  put(row.scales, get<Quad>(block + 192));
  UNROLLED_FOR (int half = 0; half < 2; half++) {
    u32 high[8];
    UNROLLED_FOR (int s = 0; s < 8; s++) high[s] = get<u32>(block + 128 + half * 32 + s * 4);
    UNROLLED_FOR (int s = 0; s < 8; s += 4) {
      exchange<4>(high[s], high[s + 2]);
      exchange<4>(high[s + 1], high[s + 3]);
      exchange<2>(high[s], high[s + 1]);
      exchange<2>(high[s + 2], high[s + 3]);
    }
    UNROLLED_FOR (int b = 0; b < 4; b++) {
      put(row.codes, nibbles(block + half * 64 + b % 2 * 32, b / 2));
      put(row.codes, high[b]);
      put(row.codes, high[4 + b]);
    }
  }
}

}  // namespace repack

// `type` is GGUF's number, and `starts` are the offsets in a packed row of the members of Row. Padding is
// left alone.
EXPORT void specloom_repack(int type, const repack::u8* blocks, i64 rows, i64 count, repack::u8* out,
                            i64 row_bytes, const i64* starts) {
  using namespace repack;
  const auto each = [&](int bytes, auto convert) {
    for (u8* at = out; at < out + rows * row_bytes; at += row_bytes) {
      Row row{at + starts[0], at + starts[1], at + starts[2], at + starts[3], at + starts[4]};
      const u8* first = blocks + (at - out) / row_bytes * count * bytes;
      for (const u8 *block = first, *end = first + count * bytes; block < end; block += bytes)
        convert(block, row);
    }
  };
  switch (type) {
    case 2:
      return each(18, [](const u8* block, Row& row) INLINED { q4_0(block, row); });
    case 6:
      return each(22, [](const u8* block, Row& row) INLINED { q5_0(block, row); });
    case 8:
      return each(34, [](const u8* block, Row& row) INLINED { q8_0(block, row); });
    case 12:
      return each(144, [](const u8* block, Row& row) INLINED { q4_k(block, row); });
    case 13:
      return each(176, [](const u8* block, Row& row) INLINED { q5_k(block, row); });
    case 14:
      return each(210, [](const u8* block, Row& row) INLINED { q6_k(block, row); });
  }
}
