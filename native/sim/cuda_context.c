/* Contexts, and each thread's stack of them. */
#include "libcuda.h"

enum { DEEPEST = 64 };

struct context contexts[MOST_CONTEXTS];

static _Thread_local struct context *stack[DEEPEST + 1]; /* the bottom stays null */
static _Thread_local unsigned depth;

void forget_contexts(void)
{
    for (struct context *context = contexts; context < contexts + MOST_CONTEXTS; context++)
        if (context->device)
            *context = (struct context){0};
    depth = 0;
}

static int check_active(const struct context *context)
{
    TRY(check_initialised());
    return context && context->is_active ? OK : ERROR_INVALID_CONTEXT;
}

int current_context(struct context **context)
{
    return check_active(*context = stack[depth]);
}

static int claim(struct device *device, struct context **claimed)
{
    TRY(use_device(device));
    for (struct context *context = contexts; context < contexts + MOST_CONTEXTS; context++)
        if (!context->device) {
            context->device = device;
            *claimed = context->legacy.context = context;
            return OK;
        }
    return ERROR_OUT_OF_MEMORY;
}

static void activate(struct context *context)
{
    if (!atomic_exchange(&context->is_active, true))
        context->device->user->contexts++;
}

/* Lets the context's kernels finish first. */
static void deactivate(struct context *context)
{
    if (!context || !atomic_exchange(&context->is_active, false))
        return;
    sleep_until(context->end);
    LOCKED;
    free_memory_of(context);
    context->device->user->contexts--;
    if (context != context->device->primary)
        context->device = NULL;
}

CALL(cuDevicePrimaryCtxRetain, , 7000, (struct context * *context, int ordinal))
{
    struct device *device;
    TRY(find_device(ordinal, &device));
    LOCKED;
    if (!device->primary)
        TRY(claim(device, &device->primary));
    device->primary_holders++;
    activate(*context = device->primary);
    return OK;
}

CALL(cuDevicePrimaryCtxRelease, _v2, 11000, (int ordinal))
{
    struct device *device;
    TRY(find_device(ordinal, &device));
    {
        LOCKED;
        REQUIRE(device->primary_holders, INVALID_CONTEXT);
        if (--device->primary_holders)
            return OK;
    }
    deactivate(device->primary);
    return OK;
}

/* Its holders stay its holders, and the next retain brings it back. */
CALL(cuDevicePrimaryCtxReset, _v2, 11000, (int ordinal))
{
    struct device *device;
    TRY(find_device(ordinal, &device));
    {
        LOCKED;
        if (!device->primary)
            return OK;
    }
    deactivate(device->primary);
    return OK;
}

CALL(cuDevicePrimaryCtxGetState, , 7000, (int ordinal, unsigned *flags, int *is_active))
{
    struct device *device;
    TRY(find_device(ordinal, &device));
    LOCKED;
    *flags = 0;
    *is_active = device->primary && device->primary->is_active;
    return OK;
}

CALL(cuCtxPushCurrent, _v2, 4000, (struct context * context))
{
    TRY(check_initialised());
    REQUIRE(context, INVALID_CONTEXT);
    REQUIRE(depth < DEEPEST, OUT_OF_MEMORY);
    stack[++depth] = context;
    return OK;
}

CALL(cuCtxPopCurrent, _v2, 4000, (struct context * *context))
{
    TRY(check_initialised());
    REQUIRE(depth, INVALID_CONTEXT);
    if (context)
        *context = stack[depth];
    depth--;
    return OK;
}

CALL(cuCtxSetCurrent, , 4000, (struct context * context))
{
    TRY(check_initialised());
    depth -= depth > 0;
    return context ? cuCtxPushCurrent_v2(context) : OK;
}

CALL(cuCtxGetCurrent, , 4000, (struct context * *context))
{
    *context = stack[depth];
    return check_initialised();
}

CALL(cuCtxCreate, _v2, 3020, (struct context * *context, unsigned flags, int ordinal))
{
    struct device *device;
    TRY(find_device(ordinal, &device));
    REQUIRE(depth < DEEPEST, OUT_OF_MEMORY);
    LOCKED;
    TRY(claim(device, context));
    activate(*context);
    return cuCtxPushCurrent_v2(*context);
}

CALL(cuCtxCreate, _v3, 11040,
     (struct context * *context, void *affinities, int count, unsigned flags, int ordinal))
{
    return cuCtxCreate_v2(context, flags, ordinal);
}

CALL(cuCtxCreate, _v4, 12050,
     (struct context * *context, void *options, unsigned flags, int ordinal))
{
    return cuCtxCreate_v2(context, flags, ordinal);
}

CALL(cuCtxDestroy, _v2, 4000, (struct context * context))
{
    TRY(check_active(context));
    deactivate(context);
    depth -= stack[depth] == context;
    return OK;
}

CALL(cuCtxGetDevice, _v2, 13000, (int *ordinal, struct context *context))
{
    context = context ? context : stack[depth];
    TRY(check_active(context));
    *ordinal = context->device->ordinal;
    return OK;
}

CALL(cuCtxGetDevice, , 2000, (int *ordinal))
{
    return cuCtxGetDevice_v2(ordinal, NULL);
}

CALL(cuCtxSynchronize, _v2, 13000, (struct context * context))
{
    context = context ? context : stack[depth];
    TRY(check_active(context));
    TRY(check_context_not_capturing(context));
    TRY(check_unsafe_call());
    sleep_until(context->end);
    return OK;
}

CALL(cuCtxSynchronize, , 2000, (void))
{
    return cuCtxSynchronize_v2(NULL);
}
