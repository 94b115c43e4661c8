/* Hooks for every way to start work on a GPU. */
#include "lanes.h"
#include "share.h"
#include "turns.h"

struct launch {
    CUstream stream;
    struct lane *lane; /* NULL: no work starts, so the call only passes through */
};

/* Waits until the launch may go ahead. */
static CUresult begin(struct launch *launch)
{
    CUstreamCaptureStatus is_capturing;
    CUcontext context;
    if (real.cuStreamIsCapturing(launch->stream, &is_capturing) != CUDA_SUCCESS || is_capturing)
        return CUDA_SUCCESS;
    if (real.cuStreamGetCtx(launch->stream, &context) != CUDA_SUCCESS)
        return CUDA_SUCCESS; /* the driver has its own error for that */
    CUresult error;
    struct lane *lane = lane_of(context, launch->stream, &error);
    if (!lane)
        return error;
    lane_wait_for_room(lane);
    if (!turns_enter(lane->card))
        return CUDA_ERROR_OUT_OF_MEMORY;
    launch->lane = lane;
    return CUDA_SUCCESS;
}

static CUresult finish(struct launch *launch, CUresult result)
{
    if (launch->lane) {
        lane_record(launch->lane, launch->stream);
        turns_leave(launch->lane->card);
    }
    return result;
}

#define GATED(given, by_default, call) \
    struct launch launch = {.stream = (given) ? (given) : (by_default)}; \
    CUresult result = begin(&launch); \
    return result == CUDA_SUCCESS ? finish(&launch, call) : result

#define SHAPE_PARAMETERS \
    CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, \
        unsigned bz, unsigned shared
#define SHAPE kernel, gx, gy, gz, bx, by, bz, shared

#define LAUNCHES(suffix, by_default) \
    CUresult cuLaunchKernel##suffix(SHAPE_PARAMETERS, CUstream stream, void **values, \
                                    void **extra) \
    { \
        GATED(stream, by_default, real.cuLaunchKernel##suffix(SHAPE, stream, values, extra)); \
    } \
    CUresult cuLaunchCooperativeKernel##suffix(SHAPE_PARAMETERS, CUstream stream, void **values) \
    { \
        GATED(stream, by_default, real.cuLaunchCooperativeKernel##suffix(SHAPE, stream, values)); \
    } \
    CUresult cuLaunchKernelEx##suffix(const CUlaunchConfig *config, CUfunction kernel, \
                                      void **values, void **extra) \
    { \
        CUstream stream = config ? config->hStream : NULL; \
        GATED(stream, by_default, real.cuLaunchKernelEx##suffix(config, kernel, values, extra)); \
    } \
    CUresult cuGraphLaunch##suffix(CUgraphExec graph, CUstream stream) \
    { \
        GATED(stream, by_default, real.cuGraphLaunch##suffix(graph, stream)); \
    }
LAUNCHES(, CU_STREAM_LEGACY)
LAUNCHES(_ptsz, CU_STREAM_PER_THREAD)

CUresult cuLaunch(CUfunction kernel)
{
    GATED(NULL, CU_STREAM_LEGACY, real.cuLaunch(kernel));
}

CUresult cuLaunchGrid(CUfunction kernel, int width, int height)
{
    GATED(NULL, CU_STREAM_LEGACY, real.cuLaunchGrid(kernel, width, height));
}

CUresult cuLaunchGridAsync(CUfunction kernel, int width, int height, CUstream stream)
{
    GATED(stream, CU_STREAM_LEGACY, real.cuLaunchGridAsync(kernel, width, height, stream));
}

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *parts, unsigned count,
                                              unsigned flags)
{
    struct launch launches[MAX_CARDS] = {0};
    CUresult result = count <= MAX_CARDS ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
    for (unsigned i = 0; parts && i < count && result == CUDA_SUCCESS; i++) {
        launches[i].stream = parts[i].hStream ? parts[i].hStream : CU_STREAM_LEGACY;
        result = begin(&launches[i]);
    }
    if (result == CUDA_SUCCESS)
        result = real.cuLaunchCooperativeKernelMultiDevice(parts, count, flags);
    for (unsigned i = 0; i < MAX_CARDS; i++)
        finish(&launches[i], result);
    return result;
}
