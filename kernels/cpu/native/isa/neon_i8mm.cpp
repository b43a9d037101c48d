// NEON with the 8-bit matrix instructions of Armv8.6.
#define SPECLOOM_MATRIX_DOT
#include "neon.cpp"
