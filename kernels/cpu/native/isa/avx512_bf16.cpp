// AVX-512 with the bfloat16 dot product.
#define SPECLOOM_PAIR_DOT
#include "avx512.cpp"
