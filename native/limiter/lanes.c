#include "lanes.h"

#include <pthread.h>
#include <string.h>

#include "share.h"

enum { MAX_CONTEXTS = 64, MAX_LANES = 64, MAX_BATCH = 16 };
#define BATCH_TIME (3 * MILLISECONDS) /* two of these keep the GPU fed while we are descheduled */
#define SPIN_TIME (200 * MICROSECONDS)
/* Queued work may be waiting for something that this very thread does next. */
#define LONGEST_WAIT (2000 * MILLISECONDS)

static struct context {
    _Atomic(CUcontext) handle;
    _Atomic int lane_count;
    struct lane lanes[MAX_LANES];
} contexts[MAX_CONTEXTS];

/* Held to add or drop anything, and by the monitor while it asks. A launch does not take it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int context_count;

/* While any thread captures a graph, CUDA forbids event queries to all that have not opted out. */
static CUstreamCaptureMode set_capture_mode(CUstreamCaptureMode mode)
{
    real.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

static struct context *find_context(CUcontext handle)
{
    for (int i = 0, count = context_count; i < count; i++)
        if (contexts[i].handle == handle)
            return &contexts[i];
    return NULL;
}

/* Beyond MAX_LANES streams share lanes, which only makes the measuring less exact. */
static struct lane *find_lane(struct context *context, uintptr_t stream)
{
    int count = context ? context->lane_count : 0;
    for (int i = 0; i < count; i++)
        if (context->lanes[i].stream == stream)
            return &context->lanes[i];
    return count == MAX_LANES ? &context->lanes[(stream * 0x9e3779b97f4a7c15u >> 32) % MAX_LANES]
                              : NULL;
}

static CUresult add_lane(struct context *context, uintptr_t stream)
{
    struct lane *lane = &context->lanes[context->lane_count];
    CUdevice device;
    CUcontext pushed = context->handle;
    CUresult result = real.cuCtxPushCurrent_v2(pushed);
    if (result != CUDA_SUCCESS)
        return result;
    CUstreamCaptureMode mode = set_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
    if ((result = real.cuCtxGetDevice(&device)) == CUDA_SUCCESS &&
        (lane->card = card_of_device(device)) == NO_CARD)
        result = CUDA_ERROR_NOT_PERMITTED;
    for (int i = 0; i < 2 && result == CUDA_SUCCESS; i++)
        result = real.cuEventCreate(&lane->events[i], CU_EVENT_DISABLE_TIMING);
    set_capture_mode(mode);
    real.cuCtxPopCurrent_v2(&pushed);
    if (result == CUDA_SUCCESS) {
        lane->stream = stream;
        lane->batch = 1;
        lane->left = 1;
        context->lane_count++;
    }
    return result;
}

struct lane *lane_of(CUcontext handle, CUstream stream, CUresult *error)
{
    uintptr_t key = stream == CU_STREAM_PER_THREAD ? (uintptr_t)pthread_self() : (uintptr_t)stream;
    struct lane *lane = find_lane(find_context(handle), key);
    if (lane)
        return lane;
    pthread_mutex_lock(&lock);
    struct context *context = find_context(handle);
    if (!context && !(context = find_context(NULL)) && context_count < MAX_CONTEXTS)
        context = &contexts[context_count++];
    *error = CUDA_ERROR_OUT_OF_MEMORY;
    if (context) {
        context->handle = handle;
        if (!find_lane(context, key))
            *error = add_lane(context, key);
        lane = find_lane(context, key);
    }
    pthread_mutex_unlock(&lock);
    return lane;
}

/* It sleeps only when the GPU is well behind, and then a spin would starve the monitor. */
static bool wait_for(CUevent event, int64_t start)
{
    CUstreamCaptureMode mode = set_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
    int64_t waited = 0;
    while (waited < LONGEST_WAIT && real.cuEventQuery(event) == CUDA_ERROR_NOT_READY)
        if ((waited = now() - start) > SPIN_TIME)
            nanosleep(&(struct timespec){.tv_nsec = SPIN_TIME}, NULL);
    set_capture_mode(mode);
    return waited < LONGEST_WAIT;
}

/* Two threads on one stream may race here. The worst that follows is a batch of the wrong length.
 */
void lane_wait_for_room(struct lane *lane)
{
    unsigned left = atomic_load_explicit(&lane->left, memory_order_relaxed);
    if (left > 0) {
        atomic_store_explicit(&lane->left, left - 1, memory_order_relaxed);
        return;
    }
    unsigned older = !lane->current, batch = lane->batch;
    bool is_moving = wait_for(lane->events[older], now());
    int64_t at = now(), took = at - lane->batch_started;
    if (!is_moving)
        batch = MAX_BATCH;
    else if (took > 2 * BATCH_TIME)
        batch = (unsigned)(batch * BATCH_TIME / took) + 1;
    else if (took < BATCH_TIME / 2 && batch < MAX_BATCH)
        batch = batch * 2 < MAX_BATCH ? batch * 2 : MAX_BATCH;
    atomic_store_explicit(&lane->current, older, memory_order_relaxed);
    atomic_store_explicit(&lane->batch, batch, memory_order_relaxed);
    atomic_store_explicit(&lane->left, batch - 1, memory_order_relaxed);
    atomic_store_explicit(&lane->batch_started, at, memory_order_relaxed);
}

void lane_record(struct lane *lane, CUstream stream)
{
    unsigned current = lane->current; /* as an index, GCC would read it without atomicity */
    real.cuEventRecord(lane->events[current], stream);
    atomic_store_explicit(&lane->may_be_busy, true, memory_order_release);
}

static bool is_busy(struct lane *lane)
{
    if (!atomic_exchange(&lane->may_be_busy, false))
        return false;
    bool busy = real.cuEventQuery(lane->events[0]) == CUDA_ERROR_NOT_READY ||
                real.cuEventQuery(lane->events[1]) == CUDA_ERROR_NOT_READY;
    if (busy)
        lane->may_be_busy = true;
    return busy;
}

bool lanes_are_busy(int card)
{
    bool busy = false;
    pthread_mutex_lock(&lock);
    set_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
    for (struct context *context = contexts; context < contexts + context_count && !busy;
         context++) {
        CUcontext handle = context->handle;
        if (!context->lane_count || context->lanes[0].card != card ||
            real.cuCtxPushCurrent_v2(handle) != CUDA_SUCCESS)
            continue;
        for (int i = 0; i < context->lane_count && !busy; i++)
            busy = is_busy(&context->lanes[i]);
        real.cuCtxPopCurrent_v2(&handle);
    }
    pthread_mutex_unlock(&lock);
    return busy;
}

CUresult lanes_end_context(CUcontext handle, CUresult (*end)(void *, bool *), void *argument)
{
    bool has_ended = false;
    pthread_mutex_lock(&lock);
    CUresult result = end(argument, &has_ended);
    struct context *context = handle && has_ended ? find_context(handle) : NULL;
    if (context) {
        context->lane_count = 0;
        context->handle = NULL;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

void lanes_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(contexts, 0, (size_t)context_count * sizeof *contexts);
    context_count = 0;
}
