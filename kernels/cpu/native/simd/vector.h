// The vector types. A file in isa/ picks their width, defines the few primitives that the compiler
// cannot derive, and includes runtime/program.h. Each such file becomes a library of its own, so the linker
// never gets to merge functions that were compiled for different processors.
#pragma once

#include <cstdint>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))     // for a lambda
#define OUTLINED __attribute__((noinline))         // a hot loop that needs the registers to itself
#define UNROLLED_FOR _Pragma("GCC unroll 16") for  // only then do arrays of vectors stay in registers
#define EXPORT extern "C" __attribute__((visibility("default")))

using i64 = std::int64_t;

constexpr int kLanes = SPECLOOM_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef std::int8_t Bytes __attribute__((vector_size(kLanes)));

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

// How add_dots() multiplies the four bytes of each lane of codes by four signed bytes, and sums them.
enum class Dot {
  kUnsigned,  // unsigned codes, into the lane
  kSigned,    // signed codes, into the lane
  kHalves,    // unsigned codes, two products into each 16-bit half. A pair saturates, and the sum wraps around
};
