/* Runs a plan's instructions. */
#include "plan.h"

static const ky_services services = {parallel, workspace, copy, finish};

static int64_t staging_bytes(const ky_call *call) {
    const ky_nest *nest = call->nest;
    int64_t most = 0;
    for (const ky_pass *pass = nest->passes; pass < nest->passes + nest->pass_count; pass++) {
        const int column_axis = pass->kept ? last_kept_axis(nest) : nest->rank - 1;
        int64_t bytes = 0;
        for (const ky_operand *operand = pass->operands; operand < pass->operands + pass->count; operand++)
            bytes += needs_staging(call, operand, column_axis) ? KY_TILE * operand->size : 0;
        most = ky_max(most, bytes);
    }
    return most;
}

static ky_routine *routine(const ky_plan *plan, int64_t number) {
    const int64_t *pair = plan->words + plan->routines;
    while (pair[0] != number) pair += 2;
    return (ky_routine *)pair[1];
}

static int launch(const ky_plan *plan, const ky_instruction *it, const int64_t *numbers, char *const *slots,
                  int threads) {
    const ky_nest *nest = it->launch.kernel->nests;
    for (const ky_nest *end = nest + it->launch.kernel->count; nest < end; numbers += nest++->words) {
        int64_t room[nest->turned ? nest->words : 1];
        const int64_t *sizes = nest->turned ? turn(nest, numbers, room) : numbers;
        const int64_t *placements = sizes + nest->rank, *scalars = placements + nest->accesses * (nest->rank + 1);
        ky_call call = {nest, sizes, placements, scalars, plan->words + it->launch.slots, slots, 0, threads};
        call.staging = staging_bytes(&call), call.streaming = streaming_pass(&call);
        const int done = nest->routine      ? routine(plan, nest->routine)(&call, &services)
                         : nest->reduced    ? reduce(&call)
                         : is_narrow(&call) ? map_narrow(&call)
                                            : map(&call);
        if (!done) return 0;
    }
    return 1;
}

#include "control.c"

typedef struct {
    const ky_plan *plan;
    const int64_t *threads, *starts;
    char *const *slots;
    atomic_int failed;
} stage;

static void run_device(void *argument, int number) {
    stage *job = argument;
    const ky_instruction *instructions = (const ky_instruction *)job->plan->words;
    for (int64_t k = job->starts[number]; k < job->starts[number + 1] && !job->failed; k++) {
        const int64_t *numbers = job->plan->words + instructions[k].launch.numbers;
        if (!launch(job->plan, &instructions[k], numbers, job->slots, job->threads[number])) job->failed = 1;
    }
    hand_back_workspace(job->plan);
}

static int64_t interpret(const ky_plan *plan, char *const *arrays, char **slots, int64_t count) {
    for (int64_t next = 0; next < plan->instructions;) {
        const ky_instruction *it = (const ky_instruction *)plan->words + next++;
        switch ((ky_opcode)it->opcode) {
        case KY_LAUNCH:
            if (!launch(plan, it, plan->words + it->launch.numbers, slots, plan->threads)) return KY_NO_MEMORY;
            break;
        case KY_ON_DEVICES: {
            stage job = {plan, plan->words + it->devices.threads, plan->words + it->devices.starts, slots, 0};
            on_devices(run_device, &job, it->devices.count, job.threads, plan->threads);
            if (job.failed) return KY_NO_MEMORY;
            next = job.starts[it->devices.count];
            break;
        }
        case KY_COPY:
            __builtin_memcpy(slots[it->copy.to], slots[it->copy.from], it->copy.bytes);
            break;
        case KY_CHECK_FLAG: {
            const int32_t error = *(const int32_t *)slots[it->check.slot];
            if (error) return it->check.earlier + error;
            break;
        }
        default: /* KY_CONTROL */
            return interpret_control(plan, arrays, slots, count);
        }
    }
    return KY_DONE;
}

static void place_slots(const ky_plan *plan, char *const *arrays, char *scratch, char **slots) {
    const int64_t *places = plan->words + plan->places;
    for (int64_t k = 0; k < plan->arrays; k++) *slots++ = arrays[k];
    for (int64_t k = 0; k < plan->flags; k++) *slots++ = scratch + *places++;
    for (int64_t k = 0; k < plan->constants; k++) *slots++ = (char *)*places++;
    for (int64_t k = 0; k < plan->temporaries; k++) *slots++ = scratch + *places++;
}

int64_t ky_run(const ky_plan *plan, char *const *arrays) {
    const int64_t count = plan->arrays + plan->flags + plan->constants + plan->temporaries;
    const int sweep_due = count_call();
    pooled *borrowed = 0;
    char *few[256], **slots = count <= 256 ? few : malloc(count * sizeof *slots);
    char *scratch = plan->arena ? arena(plan->arena, &borrowed) : 0;
    int64_t status = KY_NO_MEMORY;
    if (slots && (scratch || !plan->arena))
        place_slots(plan, arrays, scratch, slots), status = interpret(plan, arrays, slots, count);
    hand_back_workspace(plan);
    if (borrowed) hand_back(borrowed, plan);
    if (slots != few) free(slots);
    if (sweep_due) sweep(0);
    return status;
}
