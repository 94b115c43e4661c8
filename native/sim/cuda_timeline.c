/* Nothing runs: a launch books the next free stretch of its GPU's time, and waiting is sleeping
 * until that stretch is over. */
#include <errno.h>

#include "libcuda.h"

static u64 booked; /* by this process */

void forget_kernels(void)
{
    booked = 0;
}

void sleep_until(u64 time)
{
    enum { SPIN = 100 * 1000 }; /* a sleep overshoots by about this much */
    if (time > now() + SPIN) {
        u64 early = time - SPIN;
        struct timespec wake = {(time_t)(early / 1000000000), (long)(early % 1000000000)};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL) == EINTR)
            continue;
    }
    while (now() < time)
        continue;
}

static struct kernel book(struct place *place, u64 time, u64 length)
{
    u64 busy_until = place->busy_until, start;
    do
        start = later(busy_until, time);
    while (!atomic_compare_exchange_weak(&place->busy_until, &busy_until, start + length));
    if (length)
        place->booked += length;
    return (struct kernel){start, start + length};
}

static void set_end(_Atomic u64 *end, u64 time)
{
    atomic_store_explicit(end, time, memory_order_release); /* a plain store would cost a fence */
}

int run_kernel(struct stream *stream, u64 nanoseconds)
{
    TRY(check_legacy_use(stream));
    struct context *context = stream->context;
    for (u64 room_at;; sleep_until(room_at)) {
        LOCKED;
        REQUIRE(context->is_active, INVALID_CONTEXT);
        if (stream->capture) {
            struct graph *graph;
            TRY(captured_graph(stream, &graph));
            add_kernel(graph, nanoseconds);
            return OK;
        }
        struct kernel *oldest = &context->queue[context->launches % QUEUE_LENGTH];
        u64 time = now();
        if ((room_at = oldest->end) > time)
            continue;
        *oldest = book(context->device->place, time, nanoseconds);
        context->launches++;
        booked += nanoseconds;
        set_end(&stream->end, oldest->end);
        set_end(&context->end, oldest->end);
        if (!stream->is_non_blocking)
            set_end(&context->blocking_end, oldest->end);
        return OK;
    }
}

static u64 work_after(const struct context *context, u64 time)
{
    u64 work = 0;
    for (u64 age = 1; age <= QUEUE_LENGTH; age++) {
        struct kernel kernel = context->queue[(context->launches - age) % QUEUE_LENGTH];
        if (kernel.end <= time)
            break;
        work += kernel.end - later(kernel.start, time);
    }
    return work;
}

/* For tests, and not in the real driver: the GPU time that this process has had so far. */
EXPORT u64 simBusyNanoseconds(void)
{
    LOCKED;
    u64 time = now(), busy = booked;
    for (const struct context *context = contexts; context < contexts + MOST_CONTEXTS; context++)
        if (context->device)
            busy -= work_after(context, time);
    return busy;
}
