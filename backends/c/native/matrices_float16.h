/* Makes matrices.c the library for float16. */
#define ROUTINE ky_matrices_float16
#define SIZE 2
#define LOAD(at, n) ky_load(float16, 16, at, n)
