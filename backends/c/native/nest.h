/* The contract between a generated kernel and the runtime.
 *
 * A kernel is a table of nests, and a nest a list of passes. A pass's body computes one two-dimensional tile whose
 * columns are dense. The runtime does the rest: outer axes, tiling, threads, and copying through a buffer whatever is
 * not dense. So kernels are small, and the same whatever the sizes. */
#pragma once

#if __GNUC__ < 9 && !defined __clang__
#error "this gcc is too old: kernelyard needs version 9 or later"
#endif

typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;

enum { KY_MAX_AXES = 32, KY_MAX_OPERANDS = 96, KY_NO_AXIS = -1 };

/* An operand's first element in a tile, and the bytes from one row, and one column, to the next. */
typedef struct {
    char *at;
    int64_t row, column;
} ky_cursor;

typedef struct {
    int64_t rows, columns;
    const int64_t *scalars;
    ky_cursor operands[KY_MAX_OPERANDS];
} ky_tile;

typedef enum {
    KY_READ,    /* read as dense columns */
    KY_WRITE,   /* written as dense columns */
    KY_AS_IS,   /* the body follows the strides itself */
    KY_SLOT,    /* scratch, with one element for each kept point */
    KY_PARTIAL, /* the same, but each part of the reduced range has its own */
    KY_PRODUCT, /* the nest's matrix product, as floats */
} ky_role;

typedef struct {
    ky_role role;
    int size;   /* bytes in an element */
    int buffer; /* negative for a bare position */
    int index;  /* of the access or slot */
} ky_operand;

/* A kept pass has the kept points as its columns, and as its rows the partial results that it must combine. */
typedef struct {
    void (*body)(const ky_tile *);
    int kept, count;
    const ky_operand *operands;
} ky_pass;

typedef struct {
    int size;
    int64_t start; /* the bits that each element holds before the first pass */
} ky_slot;

typedef enum { KY_FLOAT32, KY_FLOAT16, KY_BFLOAT16 } ky_factor;

/* See Geometry in loops/kernel.py. */
typedef struct {
    int64_t block, scale_block, scale_column, zero_block, zero_column;
} ky_packing;

/* A quantised right operand, whose lines are `pitch` bytes apart. */
typedef struct {
    const char *at, *zeros;
    const float *scales;
    int64_t pitch;
    ky_packing packing;
} ky_codes;

/* Some of the depth, from a multiple of 16 on, of at most one vector of columns. */
typedef struct {
    int64_t start, depth, column, columns;
} ky_span;
enum { KY_MOST_DECODED = 1024 }; /* of the depth */

/* Writes a span's weights, `pitch` floats apart; or adds to the vector `to` their product with a row `left`. */
typedef void ky_decoder(const ky_codes *, const ky_span *, float *to, int64_t pitch, const float *left);

typedef struct {
    int convolution;
    ky_factor dtype;
    int left, right;
    ky_decoder *decode; /* if the right operand is quantised */
    int bits, scales, zeros;
} ky_product;

/* What an attention's nest has for its product. See Attending in loops/kernel.py. */
typedef struct {
    ky_product product;
    int values, mask;
    enum { KY_BOOL_MASK = KY_BFLOAT16 + 1, KY_INT32_MASK } mask_dtype; /* or a ky_factor */
    int causal;
    enum { KY_NO_ROWS, KY_HIDDEN_ROWS, KY_NAN_ROWS } zeroed;
    int logsumexp;
    int upstream, logsumexps, alignments; /* the gradients' further buffers */
} ky_attention;

/* A tile's columns are the last axis. A nest is called with `words` numbers: the axes' sizes, then each access's
 * offset and strides in elements, then the scalars, then a product's geometry. */
typedef struct {
    int rank, row_axis;
    uint32_t reduced; /* a bit for each axis */
    int sequential;   /* whether those axes must be taken in order, by one thread */
    int accesses, scalars, words;
    int cost; /* roughly the cycles that 16 points take */
    int pass_count, slot_count;
    const ky_pass *passes;
    const ky_slot *slots;
    const ky_product *product;
    int turned; /* the last axis comes so many places earlier in the numbers, whose own last axis is short */
    uint32_t routine; /* the number of the library that runs it, or 0 for the runtime */
} ky_nest;

typedef struct {
    int count;
    const ky_nest *nests;
} ky_kernel;
