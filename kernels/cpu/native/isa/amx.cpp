// AVX-512 with Intel's Advanced Matrix Extensions, and the byte permutes that all such processors have.
#define SPECLOOM_AMX
#define SPECLOOM_BFLOAT16_TILES
#include "avx512_vnni.cpp"
