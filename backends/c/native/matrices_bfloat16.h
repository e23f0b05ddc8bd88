/* Makes matrices.c the library for bfloat16. */
#define ROUTINE ky_matrices_bfloat16
#define SIZE 2
#define LOAD(at, n) ky_load(bfloat16, 16, at, n)
/* Before gcc 10, the assembler may not know AVX512-BF16. */
#if defined __AVX512F__ && (__GNUC__ >= 10 || defined __clang__)
#define PAIRS
#endif
