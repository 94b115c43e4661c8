/* Events. Each is the time at which its stream gets to it. */
#include <stdlib.h>

#include "libcuda.h"

enum { NEVER_RECORDED, CAPTURED }; /* in place of a time */
enum { DISABLE_TIMING = 2 };

struct event {
    const struct context *context;
    bool is_timed;
    _Atomic u64 time;
};

CALL(cuEventCreate, , 2000, (struct event * *event, unsigned flags))
{
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(*event = malloc(sizeof **event), OUT_OF_MEMORY);
    **event = (struct event){.context = context, .is_timed = !(flags & DISABLE_TIMING)};
    return OK;
}

CALL(cuEventDestroy, _v2, 4000, (struct event * event))
{
    REQUIRE(event, INVALID_HANDLE);
    free(event);
    return OK;
}

STREAM_CALL(cuEventRecord, , 2000, (struct event * event, struct stream *stream), (event, stream))
{
    TRY(find_stream(&stream));
    REQUIRE(event && event->context == stream->context, INVALID_HANDLE);
    TRY(check_legacy_use(stream));
    u64 time = stream->capture ? CAPTURED : later(stream_end(stream), now());
    atomic_store_explicit(&event->time, time, memory_order_release);
    return OK;
}

static int find_time(const struct event *event, u64 *time)
{
    REQUIRE(event, INVALID_HANDLE);
    REQUIRE(event->context->is_active, INVALID_CONTEXT);
    return (*time = event->time) == CAPTURED ? ERROR_CAPTURED_EVENT : OK;
}

CALL(cuEventQuery, , 2000, (struct event * event))
{
    u64 time;
    TRY(find_time(event, &time));
    TRY(check_unsafe_call());
    return time <= now() ? OK : ERROR_NOT_READY;
}

CALL(cuEventSynchronize, , 2000, (struct event * event))
{
    u64 time;
    TRY(find_time(event, &time));
    TRY(check_unsafe_call());
    sleep_until(time);
    return OK;
}

CALL(cuEventElapsedTime, , 2000, (float *milliseconds, struct event *start, struct event *end))
{
    u64 from, to;
    TRY(find_time(start, &from));
    TRY(find_time(end, &to));
    REQUIRE(from != NEVER_RECORDED && to != NEVER_RECORDED, INVALID_HANDLE);
    REQUIRE(start->is_timed && end->is_timed, INVALID_HANDLE);
    REQUIRE(later(from, to) <= now(), NOT_READY);
    *milliseconds = (float)((double)(long long)(to - from) / 1e6);
    return OK;
}

CALL(cuEventElapsedTime, _v2, 12080, (float *milliseconds, struct event *start, struct event *end))
{
    return cuEventElapsedTime(milliseconds, start, end);
}
