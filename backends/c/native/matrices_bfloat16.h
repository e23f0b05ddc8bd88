/* Makes matrices.c the library for bfloat16. */
#define ROUTINE ky_matrices_bfloat16
#define SIZE 2
#define LOAD(at, n) ky_load(bfloat16, 16, at, n)
#if defined __AVX512F__
#define PAIRS
#endif
