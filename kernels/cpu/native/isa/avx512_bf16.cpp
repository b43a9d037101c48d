// AVX-512 with the 8-bit and bfloat16 dot products.
#define SPECLOOM_PAIR_DOT
#include "avx512_vnni.cpp"
