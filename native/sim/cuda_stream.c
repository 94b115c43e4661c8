/* Streams. Each only remembers when its last kernel ends. */
#include <stdlib.h>

#include "libcuda.h"

int find_stream(struct stream **stream)
{
    static _Thread_local struct stream own[MOST_CONTEXTS];
    if (*stream && *stream != LEGACY_STREAM && *stream != PER_THREAD_STREAM)
        return (*stream)->context->is_active ? OK : ERROR_INVALID_CONTEXT;
    struct context *context;
    TRY(current_context(&context));
    *stream = *stream == PER_THREAD_STREAM ? &own[context - contexts] : &context->legacy;
    if (!(*stream)->context)
        (*stream)->context = context;
    return OK;
}

/* The legacy stream and the blocking streams wait for each other. */
u64 stream_end(const struct stream *stream)
{
    const struct context *context = stream->context;
    if (stream == &context->legacy)
        return context->blocking_end;
    return stream->is_non_blocking ? stream->end : later(stream->end, context->legacy.end);
}

CALL(cuStreamCreate, , 2000, (struct stream * *stream, unsigned flags))
{
    struct context *context;
    TRY(current_context(&context));
    REQUIRE(*stream = malloc(sizeof **stream), OUT_OF_MEMORY);
    **stream = (struct stream){.context = context, .is_non_blocking = flags & 1};
    return OK;
}

CALL(cuStreamDestroy, _v2, 4000, (struct stream * stream))
{
    REQUIRE(stream && stream != LEGACY_STREAM && stream != PER_THREAD_STREAM, INVALID_HANDLE);
    TRY(check_not_capturing(stream));
    free(stream);
    return OK;
}

static int find_end(struct stream *stream, u64 *end)
{
    TRY(find_stream(&stream));
    TRY(check_legacy_use(stream));
    TRY(check_not_capturing(stream));
    *end = stream_end(stream);
    return OK;
}

STREAM_CALL(cuStreamSynchronize, , 2000, (struct stream * stream), (stream))
{
    u64 end;
    TRY(find_end(stream, &end));
    sleep_until(end);
    return OK;
}

STREAM_CALL(cuStreamQuery, , 2000, (struct stream * stream), (stream))
{
    u64 end;
    TRY(find_end(stream, &end));
    return end <= now() ? OK : ERROR_NOT_READY;
}

STREAM_CALL(cuStreamGetCtx, , 9020, (struct stream * stream, struct context **context),
            (stream, context))
{
    TRY(find_stream(&stream));
    *context = stream->context;
    return OK;
}
