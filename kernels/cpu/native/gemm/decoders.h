// One decoder for each code. A panel is its rows' 32-bit words, transposed, so each load gives one word of
// many rows. A decoder stands at one block of 32 columns, and has:
//   four(panel, step)   columns 4 * step to 4 * step + 3 of the block, as an unsigned byte each
//   advance()           moves to the next block
//   kCentre             the byte that stands for zero. No byte is further from it than it is from 0.
//   kWidth              the bits for each column in the part called `codes`
//   kGroup              the fewest columns that have one scale, in the formats that use the code
//   kBlockBytes         of the part called `codes`
//   kFetchedBytes       enough for those and for a block's share of the other parts
//   kCheap              whether decoding costs so little that every tile of a matmul may repeat it
// kernels/bit_fields.py gives the planes, and kernels/codebooks.py the levels and the grids.
#pragma once

#include "../runtime/operands.h"

constexpr int kWord = 4 * kPanel;  // bytes of a panel for each word of its rows
constexpr unsigned kEachByte = 0x01010101;

// Moves bit `from` of each lane to bit `to`.
INLINE Bits moved(Bits x, int from, int to) { return from <= to ? x << (to - from) : x >> (from - to); }

// Four columns of a plane, from bit `to` of their bytes.
template <int Width>
INLINE Bits in_plane(const char* plane, int step, int to) {
  const int word = Width == 4 ? step % 4 : step * Width / 8;
  const int bit = Width == 4 ? step / 4 * 4 : step * Width % 8;
  return moved(read<Bits>(plane + word * kWord), bit, to) & ((1 << Width) - 1) * kEachByte << to;
}

template <int Width, int Group = 32, int Centre = 1 << (Width - 1)>
class Integers {
 public:
  static constexpr int kWidth = Width;
  static constexpr int kCentre = Centre;
  static constexpr int kGroup = Group;
  static constexpr int kBlockBytes = Width * kWord;
  static constexpr int kFetchedBytes = kBlockBytes + kLine;
  static constexpr bool kCheap = Width >= 4;

  INLINE Integers(const Scheme& scheme, i64 block) : codes_(scheme.codes + block * kBlockBytes) {}
  INLINE void advance() { codes_ += kBlockBytes; }

  INLINE Bits four(const char* panel, int step) const {
    constexpr int kLow = Width == 8 ? 8 : Width >= 4 ? 4 : std::min(Width, 2);
    const Bits low = in_plane<kLow>(panel + codes_, step, 0);
    if constexpr (Width == kLow)
      return low;
    else
      return low | in_plane<Width - kLow>(panel + codes_ + kLow * kWord, step, kLow);
  }

 protected:
  i64 codes_;  // bytes into a panel
};

// The bytes of these two are not integers, so they have no centre, and are multiplied as floats.
struct E4m3 : Integers<8, 32, 0> {
  using Integers::Integers;
};
struct FloatLevels : Integers<4, 32, 0> {
  using Integers::Integers;
};

// Codes that are the numbers of levels, which are whole units.
template <int Width, int Group, int Centre>
class Levels : public Integers<Width, Group, Centre> {
 public:
  static constexpr bool kCheap = false;

  INLINE Levels(const Scheme& scheme, i64 block)
      : Integers<Width, Group, Centre>(scheme, block),
        levels_((read<Bits>(scheme.levels) ^ 128 * kEachByte) - (128 - Centre) * kEachByte) {}

  INLINE Bits four(const char* panel, int step) const {
    return look_up(levels_, Integers<Width, Group, Centre>::four(panel, step));
  }

 protected:
  Bits levels_;
};

// Codes that pick the levels of 4 or 8 columns from a grid. An entry's number has `High` bits above its byte.
template <int Columns, int High, bool Signed, int Group, int Centre>
class Grid : public Levels<8 / Columns, Group, Centre> {
  using Base = Levels<8 / Columns, Group, Centre>;

 public:
  static constexpr int kFetchedBytes = Base::kFetchedBytes + Signed * kWord;

  INLINE Grid(const Scheme& scheme, i64 block)
      : Base(scheme, block), grid_(scheme.grid), high_(scheme.high), signs_(scheme.signs), block_(block) {}

  INLINE void advance() {
    Base::advance();
    block_++;
  }

  INLINE Bits four(const char* panel, int step) const {
    const int entry = 4 * step / Columns;
    Bits numbers = read<Bits>(panel + this->codes_ + entry / 4 * kWord) >> entry % 4 * 8 & 0xff;
    if constexpr (High > 0) {
      const std::size_t bit = block_ * (kCodeBlock / Columns * High);
      const Bits high = read<Bits>(panel + high_ + bit / 32 * kWord) >> unsigned(bit % 32);
      numbers |= moved(high, entry * High, 8) & ((1 << High) - 1) << 8;
    }
    Bits levels = gather(grid_, numbers);
    if constexpr (Columns == 8) levels = levels >> step % 2 * 4 & 15 * kEachByte;
    if constexpr (Signed) levels |= in_plane<1>(panel + signs_ + block_ * kWord, step, 3);
    return look_up(this->levels_, levels);
  }

 private:
  const std::uint32_t* grid_;
  i64 high_;
  i64 signs_;
  std::size_t block_;
};

template <class T>
struct Tag {
  using Is = T;
};

// Calls body(Tag<its decoder>()), for any code but kNone.
template <class Body>
INLINE void with_decoder(const Scheme& scheme, Body body) {
  // clang-format off
  switch (scheme.code) {
    case Code::kNone:   return;
    case Code::kInt2:   return body(Tag<Integers<2, 16>>());
    case Code::kInt3:   return body(Tag<Integers<3, 16>>());
    case Code::kInt4:   return body(Tag<Integers<4>>());
    case Code::kInt5:   return body(Tag<Integers<5>>());
    case Code::kInt6:   return body(Tag<Integers<6, 16>>());
    case Code::kInt8:   return body(Tag<Integers<8>>());
    case Code::kE4m3:   return body(Tag<E4m3>());
    case Code::kNf4:
    case Code::kFp4:    return body(Tag<FloatLevels>());
    case Code::kSign:   return body(Tag<Levels<1, 32, 1>>());
    case Code::kE2m1:   return body(Tag<Levels<4, 16, 12>>());
    case Code::kIq4:    return body(Tag<Levels<4, 32, 128>>());
    case Code::kIq3S:   return body(Tag<Grid<4, 1, true, 32, 16>>());
    case Code::kIq3Xxs: return body(Tag<Grid<4, 0, true, 32, 32>>());
    case Code::kIq2S:   return body(Tag<Grid<8, 2, true, 16, 128>>());
    case Code::kIq2Xs:  return body(Tag<Grid<8, 1, true, 16, 128>>());
    case Code::kIq2Xxs: return body(Tag<Grid<8, 0, true, 32, 128>>());
    case Code::kIq1:    return body(Tag<Grid<8, 4, false, 16, 16>>());
  }
  // clang-format on
}
