/* Makes matrices.c the library for a float32 matrix times quantised weights. */
#define ROUTINE ky_products
#define SIZE 4
#define LOAD(at, n) ky_load(float32, 32, at, n)
#define CODES
