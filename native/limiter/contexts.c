/* Hooks for contexts. The end of one takes its memory and its events with it. */
#include <pthread.h>

#include "holdings.h"
#include "lanes.h"

enum { MAX_DEVICES = 64 };

/* A new context may get the handle of one that is ending. So none starts until that is forgotten,
 * or it would lose its charges and inherit dead events. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(CUcontext) primaries[MAX_DEVICES];

#define LOCKED(call) \
    ({ \
        pthread_mutex_lock(&lock); \
        CUresult answer = call; \
        pthread_mutex_unlock(&lock); \
        answer; \
    })

void contexts_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

struct ending {
    CUcontext context;
    CUresult (*destroy)(CUcontext);
    CUresult (*release)(CUdevice);
    CUdevice device;
};

static CUresult end(void *argument, bool *has_ended)
{
    struct ending *ending = argument;
    CUresult result =
        ending->destroy ? ending->destroy(ending->context) : ending->release(ending->device);
    unsigned flags;
    int is_active = 0;
    if (ending->release) /* only the last release ends a primary context */
        real.cuDevicePrimaryCtxGetState(ending->device, &flags, &is_active);
    if ((*has_ended = result == CUDA_SUCCESS && !is_active))
        holdings_release_context(ending->context);
    return result;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CUresult result = LOCKED(real.cuDevicePrimaryCtxRetain(context, device));
    if (result == CUDA_SUCCESS && device >= 0 && device < MAX_DEVICES)
        primaries[device] = *context;
    return result;
}

CUresult cuCtxCreate(CUcontext *context, unsigned flags, CUdevice device)
{
    return LOCKED(real.cuCtxCreate(context, flags, device));
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    return LOCKED(real.cuCtxCreate_v2(context, flags, device));
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                        unsigned flags, CUdevice device)
{
    return LOCKED(real.cuCtxCreate_v3(context, affinities, count, flags, device));
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *options, unsigned flags,
                        CUdevice device)
{
    return LOCKED(real.cuCtxCreate_v4(context, options, flags, device));
}

#define END_PRIMARY(name) \
    CUresult name(CUdevice device) \
    { \
        CUcontext context = device >= 0 && device < MAX_DEVICES ? primaries[device] : NULL; \
        struct ending ending = {.context = context, .release = real.name, .device = device}; \
        return LOCKED(lanes_end_context(context, end, &ending)); \
    }
END_PRIMARY(cuDevicePrimaryCtxRelease)
END_PRIMARY(cuDevicePrimaryCtxRelease_v2)
END_PRIMARY(cuDevicePrimaryCtxReset)
END_PRIMARY(cuDevicePrimaryCtxReset_v2)

#define END(name) \
    CUresult name(CUcontext context) \
    { \
        struct ending ending = {.context = context, .destroy = real.name}; \
        return LOCKED(lanes_end_context(context, end, &ending)); \
    }
END(cuCtxDestroy)
END(cuCtxDestroy_v2)
END(cuCtxDetach)
