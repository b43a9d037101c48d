// AVX-512 with the 8-bit and bfloat16 dot products.
#define SPECLOOM_PAIR_DOT
#define SPECLOOM_BFLOAT16_TILES
#include "avx512_vnni.cpp"
