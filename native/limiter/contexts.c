/* Hooks for the end of a context, which takes its memory and its events with it. */
#include "holdings.h"
#include "lanes.h"

enum { MAX_DEVICES = 64 };

static _Atomic(CUcontext) primaries[MAX_DEVICES];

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
    CUresult result = real.cuDevicePrimaryCtxRetain(context, device);
    if (result == CUDA_SUCCESS && device >= 0 && device < MAX_DEVICES)
        primaries[device] = *context;
    return result;
}

#define END_PRIMARY(name) \
    CUresult name(CUdevice device) \
    { \
        CUcontext context = device >= 0 && device < MAX_DEVICES ? primaries[device] : NULL; \
        struct ending ending = {.context = context, .release = real.name, .device = device}; \
        return lanes_end_context(context, end, &ending); \
    }
END_PRIMARY(cuDevicePrimaryCtxRelease)
END_PRIMARY(cuDevicePrimaryCtxRelease_v2)
END_PRIMARY(cuDevicePrimaryCtxReset)
END_PRIMARY(cuDevicePrimaryCtxReset_v2)

#define END(name) \
    CUresult name(CUcontext context) \
    { \
        struct ending ending = {.context = context, .destroy = real.name}; \
        return lanes_end_context(context, end, &ending); \
    }
END(cuCtxDestroy)
END(cuCtxDestroy_v2)
END(cuCtxDetach)
