/* Makes matrices.c the library for float32. */
#define ROUTINE ky_matrices_float32
#define SIZE 4
#define LOAD(at, n) ky_load(float32, 32, at, n)
