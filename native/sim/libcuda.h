/* What the files of the simulated libcuda share. Its structs mirror the driver API's. */
#ifndef SIM_LIBCUDA_H
#define SIM_LIBCUDA_H

#include <pthread.h>
#include <stdbool.h>

#include "load.h"

#define EXPORT __attribute__((visibility("default")))

#define CUDA_ERRORS(X) \
    X(INVALID_VALUE, 1, "invalid argument") \
    X(OUT_OF_MEMORY, 2, "out of memory") \
    X(NOT_INITIALIZED, 3, "initialization error") \
    X(NO_DEVICE, 100, "no CUDA-capable device is detected") \
    X(INVALID_DEVICE, 101, "invalid device ordinal") \
    X(INVALID_CONTEXT, 201, "invalid device context") \
    X(INVALID_HANDLE, 400, "invalid resource handle") \
    X(ILLEGAL_STATE, 401, "not possible in the present state") \
    X(NOT_FOUND, 500, "named symbol not found") \
    X(NOT_READY, 600, "device not ready") \
    X(NOT_SUPPORTED, 801, "operation not supported") \
    X(SYSTEM_DRIVER_MISMATCH, 803, "the library and the kernel module differ in version") \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing") \
    X(STREAM_CAPTURE_INVALIDATED, 901, "an earlier error spoiled the capture") \
    X(STREAM_CAPTURE_IMPLICIT, 906, "the legacy stream would depend on a capturing stream") \
    X(CAPTURED_EVENT, 907, "the event was last recorded in a capturing stream") \
    X(STREAM_CAPTURE_WRONG_THREAD, 908, "another thread began the capture")
#define AS_CONSTANT(name, code, text) ERROR_##name = code,
enum { CUDA_ERRORS(AS_CONSTANT) };

#define TRY(call) \
    do { \
        int failure = (call); \
        if (failure) \
            return failure; \
    } while (0)
#define REQUIRE(condition, error) TRY((condition) ? OK : ERROR_##error)

/* The linker gathers these into the table that cuGetProcAddress searches. */
struct entry {
    const char *name;
    void *function, *per_thread;
    long since;
};
#define OFFER(name, symbol, per_thread, since) \
    __attribute__((used, section("entries"), \
                   aligned(8))) static const struct entry entry_##symbol = {name, symbol, \
                                                                            per_thread, since}

/* Defines the export `name` + `suffix`, which is what `name` means from CUDA version `since`. */
#define CALL(name, suffix, since, parameters) \
    EXPORT int name##suffix parameters; \
    OFFER(#name, name##suffix, NULL, since); \
    EXPORT int name##suffix parameters

/* The same with its _ptsz twin, to which a null `stream` is the thread's own. */
#define STREAM_CALL(name, suffix, since, parameters, arguments) \
    EXPORT int name##suffix parameters; \
    EXPORT int name##suffix##_ptsz parameters \
    { \
        stream = stream ? stream : PER_THREAD_STREAM; \
        return name##suffix arguments; \
    } \
    OFFER(#name, name##suffix, name##suffix##_ptsz, since); \
    EXPORT int name##suffix parameters

/* One lock guards whatever is not atomic. LOCKED holds it to the end of the block. */
extern pthread_mutex_t driver_lock;
static inline void unlock_driver(const int *held)
{
    (void)held;
    pthread_mutex_unlock(&driver_lock);
}
#define LOCKED __attribute__((cleanup(unlock_driver))) int held = pthread_mutex_lock(&driver_lock)

enum { MOST_DEVICES = 64, MOST_CONTEXTS = 128, QUEUE_LENGTH = 1024 };

struct device {
    int ordinal;
    unsigned place_index;
    char name[96], card_uuid[48], uuid[48];
    u64 capability[2], pci[3];
    u64 total_memory, usable_memory;
    struct place *place;
    struct user *user; /* null until the process first uses the device */
    struct context *primary;
    unsigned primary_holders;
};

struct stream {
    struct context *context;
    bool is_non_blocking;
    _Atomic u64 end;
    struct capture *_Atomic capture;
};
#define LEGACY_STREAM ((struct stream *)1)
#define PER_THREAD_STREAM ((struct stream *)2)

struct context {
    struct device *device; /* null while the entry is free */
    atomic_bool is_active;
    struct stream legacy;
    _Atomic u64 end, blocking_end; /* of all its streams, and of those the legacy one waits for */
    u64 launches;
    struct kernel {
        u64 start, end;
    } queue[QUEUE_LENGTH]; /* a ring of the latest launches */
};
extern struct context contexts[MOST_CONTEXTS];

enum kind { UNUSED, LINEAR, POOLED, IN_GRAPH, ARRAY, PHYSICAL };

struct location {
    int type, id;
};
enum { ON_DEVICE = 1 };

/* How the properties of a pool and of physical memory both begin. */
struct properties {
    int type, handle_types;
    struct location location;
};

struct graph;

int check_initialised(void);
int find_device(int ordinal, struct device **device);
int find_location(struct location location, struct device **device); /* null for the host */
int current_context(struct context **context);
int find_stream(struct stream **stream); /* replaces a default stream's handle with the stream */
u64 stream_end(const struct stream *stream);
void sleep_until(u64 time);
int run_kernel(struct stream *stream, u64 nanoseconds);

/* Each refuses what a capture forbids, and spoils that capture. */
int check_unsafe_call(void);
int check_legacy_use(const struct stream *stream);
int check_not_capturing(const struct stream *stream);
int check_context_not_capturing(const struct context *context);

/* These need the lock. */
int use_device(struct device *device);
int captured_graph(const struct stream *stream, struct graph **graph);
void add_kernel(struct graph *graph, u64 nanoseconds);
int add_allocation(struct graph *graph, struct device *device, u64 size, u64 *address);
int add_free(struct graph *graph, u64 address);
int allocate(enum kind kind, struct device *device, struct context *owner, u64 size, u64 *address);
int retain(enum kind kind, u64 address);
int release(enum kind kind, u64 address);
int back_graph_memory(u64 address);
int free_pointer(u64 address);
void free_memory_of(const struct context *context);

/* A forked child starts with nothing of its parent's. */
void forget_contexts(void);
void forget_kernels(void);
void forget_captures(void);
void forget_memory(void);
void forget_mappings(void);

EXPORT int cuGraphCreate(struct graph **graph, unsigned flags);
EXPORT int cuGraphDestroy(struct graph *graph);

#endif
