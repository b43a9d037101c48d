// AVX-512 with the 8-bit and bfloat16 dot products. Intel's processors pass over this set, so it is tuned for AMD's.
#define SPECLOOM_ZEN
#define SPECLOOM_PAIR_DOT
#define SPECLOOM_BFLOAT16_TILES
#include "avx512_vnni.cpp"
