/* The strips that fit the registers. Whoever includes this defines `strip_function` and `STRIP_OF(rows, vectors)`. */
#define TALL_STRIPS(v) STRIP_OF(1, v) STRIP_OF(4, v) STRIP_OF(8, v)
#define SHORT_STRIPS(v) STRIP_OF(1, v) STRIP_OF(4, v) STRIP_OF(6, v)
#define TALL(v)                                      \
    {                                                \
        8, { strip_1_##v, strip_4_##v, strip_8_##v } \
    }
#define SHORT(v)                                     \
    {                                                \
        6, { strip_1_##v, strip_4_##v, strip_6_##v } \
    }

/* For each number of vectors: strips of one row, of four, and of as many as the registers hold. */
typedef struct {
    int rows;
    strip_function *of[3];
} strip_family;

TALL_STRIPS(1)
#if defined __AVX512F__
TALL_STRIPS(2)
TALL_STRIPS(3)
SHORT_STRIPS(4)
static const strip_family strips[VECTORS] = {TALL(1), TALL(2), TALL(3), SHORT(4)};
#elif defined KY_NEON
TALL_STRIPS(2)
SHORT_STRIPS(3)
SHORT_STRIPS(4)
static const strip_family strips[VECTORS] = {TALL(1), TALL(2), SHORT(3), SHORT(4)};
#else
SHORT_STRIPS(2)
static const strip_family strips[VECTORS] = {TALL(1), SHORT(2)};
#endif
