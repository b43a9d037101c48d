// AVX-512 with the 8-bit dot product.
#define SPECLOOM_VNNI
#include "avx512.cpp"
