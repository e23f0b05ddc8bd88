/* A plan, linked for one set of sizes, and the function that runs it. */
#pragma once
#include "runtime.h"

typedef enum {
    KY_LAUNCH,
    KY_ON_DEVICES,
    KY_COPY,
    KY_CHECK_FLAG,
    /* The rest are for a plan in which data decides sizes or what runs. That starts with KY_CONTROL. */
    KY_CONTROL,
    KY_CALCULATE,
    KY_READ_SIZES,
    KY_REQUIRE,
    KY_JUMP,
    KY_RESERVE,
    KY_RELEASE,
    KY_LAUNCH_LATE, /* its numbers are a counted list of registers */
    KY_COPY_LATE,   /* its bytes are a counted list of two registers: the bytes, and the offset to write at */
    KY_YIELD,
    KY_PLACE, /* puts slots inside another, for a plan that is linked for any sizes */
} ky_opcode;

/* KY_DIV rounds down, KY_QUOT toward zero, and KY_MOD has the divisor's sign. Each gives 0 for a divisor of 0. */
typedef enum { KY_ADD, KY_SUB, KY_MUL, KY_MAX, KY_MIN, KY_DIV, KY_QUOT, KY_MOD, KY_DIFFER, KY_BROADCAST } ky_function;

/* A list is given by its offset in the plan's `words`. A counted list starts with its length. */
typedef struct {
    int64_t opcode;
    union {
        struct {
            const ky_kernel *kernel;
            int64_t slots, numbers; /* lists */
        } launch;
        /* The launches that follow are those of `count` devices, which work at the same time. */
        struct {
            int64_t count;
            int64_t threads, starts; /* lists; the starts end with the instruction after the last device's */
        } devices;
        struct {
            int64_t to, from, bytes;
        } copy;
        /* The slot holds an int32. Unless that is 0, the run ends with it, plus the errors of `earlier` checks. */
        struct {
            int64_t slot, earlier;
        } check;
        struct {
            int64_t registers, values; /* how many, and a list of what they start with */
            int64_t numbers;           /* the most in any counted list of a launch or copy */
        } control;
        struct {
            int64_t steps, count; /* a list, with a function, its result's register and its operands' for each step */
        } calculate;
        /* Reading fills the registers from the slot. Yielding hands the slot to the caller, with them as its shape. */
        struct {
            int64_t slot, list; /* counted */
        } sizes;
        struct {
            int64_t excess, error; /* the run ends with the error if that register is positive */
        } require;
        struct {
            int64_t target, unless; /* the register is positive */
        } jump;
        struct {
            int64_t slot, bytes; /* a register */
        } heap;
        struct {
            int64_t base, slots, offsets; /* lists; the offsets are a counted one of registers */
        } place;
    };
} ky_instruction;

typedef struct {
    int64_t routines; /* a list, with the number and the address of each `ky_routine` */
    int64_t threads, arena;
    int64_t arrays, flags, constants, temporaries; /* how many slots of each kind, in this order */
    int64_t places;       /* a list: for a constant its address, and for a flag or temporary its offset in the arena */
    int64_t instructions; /* how many; they start the words */
    int64_t words[];
} ky_plan;

/* An output whose shape depends on data. A run that succeeds fills it in, and the caller then owes a `ky_release`. */
typedef struct {
    char *data;
    int64_t room, shape[16];
} ky_result;

enum { KY_DONE = 0, KY_NO_MEMORY = -1 };

/* `arrays` are the dense inputs and then the outputs, some of which may be a `ky_result`. Returns one of the above, or
 * the number of a check's error, from 1. Any thread may call it at any time. */
__attribute__((visibility("protected"))) int64_t ky_run(const ky_plan *plan, char *const *arrays);
__attribute__((visibility("protected"))) void ky_release(const ky_plan *plan, ky_result *result);
