// Any processor, through the vector extensions of GCC and clang. Four lanes are NEON or SSE2.
#define SPECLOOM_LANES 4
#include "../simd/vector.h"

#ifdef __aarch64__
// A tile of sums, in rows by vectors: 24 sums in 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
#else
constexpr int kTileRows = 2;
constexpr int kTileVectors = 4;
#endif
// The same, for weights that were just decoded into the cache.
constexpr int kCachedRows = kTileRows;
constexpr int kCachedVectors = kTileVectors;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }

INLINE Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
INLINE Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }

INLINE Vec from_float16(Shorts x) {
  const Bits bits = widen(x);
  const Bits size = bits & 0x7fff;
  const Bits normal = (size << 13) + (112u << 23);
  const Bits special = (size << 13) | 0x7f800000;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Vec) * 0x1p-24f);
  return Vec((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (bits & 0x8000) << 16);
}

// Each byte of `nibbles` picks a byte of `table`. Wider vectors have the same table in every 16 bytes.
OUTLINED static Bits look_up(Bits table, Bits nibbles) {
  typedef std::uint8_t Sixteen __attribute__((vector_size(16)));
  Sixteen found{};
  for (int i = 0; i < 16; i++) found[i] = Sixteen(table)[Sixteen(nibbles)[i] & 15];
  return Bits(found);
}

#include "../runtime/program.h"
#include "../gemm/repack.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the tile registers only once it has asked, and may refuse.
static bool amx_granted() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The other instruction sets that this machine runs, worst first. It lives here because their
// libraries must not be loaded until the answer is known.
EXPORT const char* specloom_instruction_sets() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  const bool vnni = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c >> 11 & 1);
  const bool amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1) && (d >> 24 & 1) && (c >> 1 & 1);
  const bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  // Unlike cpuid, these also ask whether the operating system saves the registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return "";
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return "avx2";
  if (!vnni) return "avx2 avx512";
  if (!bf16) return "avx2 avx512 avx512_vnni";
  if (amx && amx_granted()) return "avx2 avx512 avx512_bf16 avx512_vnni amx";
  // Intel's bfloat16 dot product is slower than its float32 one.
  if (__builtin_cpu_is("intel")) return "avx2 avx512 avx512_bf16 avx512_vnni";
  return "avx2 avx512 avx512_vnni avx512_bf16";
#elif defined(__aarch64__) && defined(__linux__)
  const bool dot_product = getauxval(AT_HWCAP) >> 20 & 1;
  const bool i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
  return !dot_product ? "" : i8mm ? "neon neon_i8mm" : "neon";
#elif defined(__aarch64__) && defined(__APPLE__)
  return "neon";
#else
  return "";
#endif
}
