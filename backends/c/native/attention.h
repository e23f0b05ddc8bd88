/* What the parts of an attention share: its operands, and arithmetic on tiles of floats. */
#pragma once
#include "maths.h"
#include "runtime.h"
#include "transposes.h"

enum {
    KEYS = 64,                          /* in a tile */
    QUERIES = KY_LANES == 16 ? 64 : 48, /* the most in a tile */
    PANEL = KY_LANES == 16 ? 4 : 3,     /* vectors whose sums fit in the registers, four rows at a time */
    ENOUGH_TASKS = 32,                  /* fewer are cut into parts, for the threads to share */
};

/* See AttentionGeometry in loops/kernel.py. A mask's positions are the queries, and its features the keys. */
typedef struct {
    int64_t offset, batch, head, position, feature;
} placement;

typedef struct {
    int64_t batch, heads, key_heads, queries, keys, features, value_features;
    placement query, key, value, mask;
    int64_t scale, softcap, fill;
} geometry;

/* Its strides are in bytes. */
typedef struct {
    const char *at;
    int64_t batch, head, position, feature;
    int dtype, size;
} operand;

typedef struct {
    float *at;
    int64_t pitch;
} matrix;

#define VECTOR(at) (*(ky_float32 *)(at))
#define ROUTINE static __attribute__((noinline))

KY_INLINE int64_t padded(int64_t floats) { return (floats + KY_LANES - 1) & -KY_LANES; }

KY_INLINE float *take(char **next, int64_t floats) {
    float *taken = (float *)*next;
    *next += (4 * floats + 63) & -64;
    return taken;
}

KY_INLINE void fill(float *at, int64_t count, float value) {
    for (int64_t k = 0; k < count; k += KY_LANES) VECTOR(at + k) = ky_f(value);
}

KY_INLINE float from_bits(int64_t bits) {
    return (union {
               uint32_t bits;
               float number;
           }){bits}
        .number;
}

KY_INLINE operand locate(const ky_call *call, int buffer, const placement *it, int dtype) {
    const int size = dtype == KY_FLOAT32 ? 4 : dtype == KY_BOOL_MASK ? 1 : 2;
    return (operand){ky_buffer(call, buffer) + it->offset * size,
                     it->batch * size,
                     it->head * size,
                     it->position * size,
                     it->feature * size,
                     dtype,
                     size};
}

KY_INLINE float greatest(ky_float32 v) {
#pragma GCC unroll 4
    for (int bit = 1; bit < KY_LANES; bit *= 2) v = ky_larger(v, ky_swap_lanes(v, bit));
    return v[0];
}

KY_INLINE float sum_of(ky_float32 v) {
#pragma GCC unroll 4
    for (int bit = 1; bit < KY_LANES; bit *= 2) v += ky_swap_lanes(v, bit);
    return v[0];
}

/* e^x for an x that is not positive. Below -88 the power of two has no bits, so it is 0 and never underflows. */
KY_INLINE ky_float32 power(ky_float32 x) {
    x = ky_larger(ky_f(-88), x);
    const ky_float32 shifted = ky_fma(x, ky_f(KY_LOG2_E), ky_f(KY_SHIFTER + 127));
    const ky_float32 f = ky_fma(x, ky_f(KY_LOG2_E), (KY_SHIFTER + 127) - shifted);
    ky_float32 p = ky_fma(f, ky_f(0x1.5bba14p-10f), ky_f(0x1.3cea88p-7f)); /* 2^f to within 1e-7 */
    p = ky_fma(f, p, ky_f(0x1.c6b752p-5f));
    p = ky_fma(f, p, ky_f(0x1.ebf9bcp-3f));
    p = ky_fma(f, p, ky_f(0x1.62e42ap-1f));
    return ky_fma(f, p, ky_f(1)) * (ky_float32)((ky_int32)shifted << 23);
}

/* What is taken from a row's scores: their greatest, unless all are hidden so far. */
KY_INLINE ky_float32 shift_for(ky_float32 most) { return ky_pick(most == -KY_INFINITY, ky_f(0), most); }

/* A bool becomes 0 where it is true, and -inf where it is false. */
KY_INLINE ky_float32 decode(const char *at, int n, const int dtype) {
    return dtype == KY_FLOAT32    ? ky_load(float32, 32, at, n)
           : dtype == KY_FLOAT16  ? ky_load(float16, 16, at, n)
           : dtype == KY_BFLOAT16 ? ky_load(bfloat16, 16, at, n)
                                  : (ky_float32)(~ky_load(bool, 8, at, n) & (ky_int32)ky_f(-KY_INFINITY));
}

KY_INLINE void decode_rows(matrix to, ky_cursor from, int64_t rows, int64_t columns, const int dtype) {
    for (; rows; rows--, to.at += to.pitch, from.at += from.row) {
        int64_t done = 0;
        for (; done + KY_LANES <= columns; done += KY_LANES)
            VECTOR(to.at + done) = decode(from.at + done * from.column, KY_LANES, dtype);
        if (done < columns) VECTOR(to.at + done) = decode(from.at + done * from.column, columns - done, dtype);
    }
}

/* Some positions of an operand as floats. The rest of each row's last vector is as for elements whose bits are 0. */
ROUTINE void read_rows(const ky_services *services, matrix to, const operand *x, const char *at, int64_t rows,
                       int64_t columns) {
    ky_cursor from = {(char *)at, x->position, x->size};
    if (x->feature != x->size && columns > 1) {
        /* The elements are gathered at the end of each row, which decoding reaches only once it has read them. */
        const ky_cursor dense = {(char *)(to.at + padded(columns)) - padded(columns) * x->size, 4 * to.pitch, x->size};
        services->copy(dense, (ky_cursor){from.at, x->position, x->feature}, rows, columns, x->size);
        from = dense;
    }
    switch (x->dtype) {
    case KY_FLOAT32: return decode_rows(to, from, rows, columns, KY_FLOAT32);
    case KY_FLOAT16: return decode_rows(to, from, rows, columns, KY_FLOAT16);
    case KY_BFLOAT16: return decode_rows(to, from, rows, columns, KY_BFLOAT16);
    default: return decode_rows(to, from, rows, columns, KY_BOOL_MASK);
    }
}

/* In whole squares. */
ROUTINE void transpose(matrix to, matrix from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += KY_LANES)
        for (int64_t column = 0; column < columns; column += KY_LANES) {
            ky_int32 square[KY_LANES];
#pragma GCC unroll 16
            KY_FOR_LANES
                square[lane] = (ky_int32)VECTOR(from.at + (row + lane) * from.pitch + column);
            ky_transpose(square);
#pragma GCC unroll 16
            KY_FOR_LANES
                VECTOR(to.at + (column + lane) * to.pitch + row) = (ky_float32)square[lane];
        }
}

/* `to` becomes `left` times `right`, times `scale`; or, with `kept`, that is added to `to` times a row of factors. */
typedef struct {
    matrix to;
    const float *left;
    int64_t left_row, left_step;
    matrix right;
    int64_t depth;
    float scale;
    const float *kept;
} product;

KY_INLINE int64_t multiply_rows(const product *it, int64_t row, int64_t end, int64_t column, const int rows,
                                const int vectors) {
    const int64_t left_row = it->left_row, left_step = it->left_step, pitch = it->right.pitch, to_pitch = it->to.pitch;
    for (; row + rows <= end; row += rows) {
        ky_float32 sums[8][PANEL];
#pragma GCC unroll 32
        for (int k = 0; k < rows * vectors; k++) sums[k / vectors][k % vectors] = ky_f(0);
        const float *left = it->left + row * left_row, *right = it->right.at + column;
        for (int64_t depth = it->depth; depth; depth--, left += left_step, right += pitch) {
            ky_float32 line[PANEL];
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) line[v] = (ky_float32)KY_WHOLE(32, right + v * KY_LANES);
#pragma GCC unroll 8
            for (int r = 0; r < rows; r++) {
                const ky_float32 factor = ky_f(left[r * left_row]);
#pragma GCC unroll 4
                for (int v = 0; v < vectors; v++) sums[r][v] = ky_fma(factor, line[v], sums[r][v]);
            }
        }
        float *to = it->to.at + row * to_pitch + column;
        const float *kept = it->kept, scale = it->scale;
#define EACH_SUM(value)                                                     \
    _Pragma("GCC unroll 32") for (int k = 0; k < rows * vectors; k++) {     \
        const int r = k / vectors, v = k % vectors;                         \
        ky_float32 *old = (ky_float32 *)(to + r * to_pitch + v * KY_LANES); \
        *old = value;                                                       \
    }
        if (kept) {
            EACH_SUM(ky_fma(*old, VECTOR(kept + column + v * KY_LANES), sums[r][v]))
        } else {
            EACH_SUM(sums[r][v] * scale)
        }
    }
    return row;
}

KY_INLINE void multiply_panel(const product *it, int64_t rows, int64_t column, const int vectors) {
    int64_t row = vectors == 1 ? multiply_rows(it, 0, rows, column, 8, 1) : 0;
    row = multiply_rows(it, row, rows, column, 4, vectors);
    if (vectors == PANEL) row = multiply_rows(it, row, rows, column, 2, vectors);
    multiply_rows(it, row, rows, column, 1, vectors);
}

/* The columns are whole vectors. */
ROUTINE void multiply(const product *it, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += PANEL * KY_LANES) {
        const int64_t vectors = (columns - column) / KY_LANES;
        if (vectors >= PANEL)
            multiply_panel(it, rows, column, PANEL);
        else if (PANEL > 3 && vectors == 3)
            multiply_panel(it, rows, column, 3);
        else if (vectors == 2)
            multiply_panel(it, rows, column, 2);
        else
            multiply_panel(it, rows, column, 1);
    }
}

/* The greatest magnitude, or infinity if there is a NaN. */
ROUTINE float magnitude(matrix x, int64_t rows, int64_t columns) {
    ky_float32 most = ky_f(0);
    for (; rows; rows--, x.at += x.pitch) {
        ky_float32 its = ky_f(0);
        for (int64_t at = 0; at < columns; at += KY_LANES) {
            const ky_float32 v = ky_abs_float32((ky_float32)KY_WHOLE(32, x.at + at));
            its = ky_larger(its, ky_pick(v == v, v, ky_f(KY_INFINITY)));
        }
        most = ky_larger(most, its);
    }
    return greatest(most);
}
