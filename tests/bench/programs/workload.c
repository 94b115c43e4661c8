/* A CUDA program that measures itself. What it prints depends on its arguments:
 *
 *   run MICROSECONDS SYNC_EVERY START END: its fraction of the GPU between two monotonic times
 *   bursts COUNT: each 1 ms burst's delay, in milliseconds
 *   launches, or followed: nanoseconds for each empty launch
 *   allocations LIVE: nanoseconds for each allocation and free
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuModuleLoadData(void **, const void *), cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   void *, void **, void **);
int cuCtxSynchronize(void), cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemFree_v2(unsigned long long);
int cuEventCreate(void **, unsigned), cuEventRecord(void *, void *);
int cuStreamIsCapturing(void *, int *), cuStreamGetCtx(void *, void **);
unsigned long long simBusyNanoseconds(void);

static void *kernel;

static void check(int result)
{
    if (result) {
        fprintf(stderr, "CUDA error %d\n", result);
        exit(1);
    }
}

static double seconds(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void launch(unsigned microseconds)
{
    check(cuLaunchKernel(kernel, microseconds, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
}

static void run_until(double end, unsigned microseconds, int sync_every)
{
    for (long count = 1; seconds(CLOCK_MONOTONIC) < end; count++) {
        launch(microseconds);
        if (sync_every && count % sync_every == 0)
            check(cuCtxSynchronize());
    }
}

static void run(unsigned microseconds, int sync_every, double start, double end)
{
    run_until(start, microseconds, sync_every);
    double from = seconds(CLOCK_MONOTONIC), before = simBusyNanoseconds();
    run_until(end, microseconds, sync_every);
    printf("%f\n", (simBusyNanoseconds() - before) / 1e9 / (seconds(CLOCK_MONOTONIC) - from));
    run_until(end + 0.3, microseconds, sync_every); /* the others may still be measuring */
}

static void bursts(int count)
{
    while (count--) {
        usleep(20000 + rand() % 40000);
        double start = seconds(CLOCK_MONOTONIC);
        launch(1000);
        check(cuCtxSynchronize());
        printf("%f\n", (seconds(CLOCK_MONOTONIC) - start) * 1e3 - 1);
    }
}

static void launches(void)
{
    enum { COUNT = 2000000 };
    launch(0);
    double start = seconds(CLOCK_THREAD_CPUTIME_ID);
    for (int i = 0; i < COUNT; i++)
        launch(0);
    printf("%f\n", (seconds(CLOCK_THREAD_CPUTIME_ID) - start) * 1e9 / COUNT);
}

/* What the limiter asks of the driver around each launch, asked directly. */
static void followed_launches(void)
{
    enum { COUNT = 2000000, DISABLE_TIMING = 2 };
    void *event, *context;
    int is_capturing;
    check(cuEventCreate(&event, DISABLE_TIMING));
    double start = seconds(CLOCK_THREAD_CPUTIME_ID);
    for (int i = 0; i < COUNT; i++) {
        check(cuStreamIsCapturing(NULL, &is_capturing));
        check(cuStreamGetCtx(NULL, &context));
        launch(0);
        check(cuEventRecord(event, NULL));
    }
    printf("%f\n", (seconds(CLOCK_THREAD_CPUTIME_ID) - start) * 1e9 / COUNT);
}

static void allocations(int live)
{
    enum { COUNT = 1000000 };
    unsigned long long pointer;
    while (live--)
        check(cuMemAlloc_v2(&pointer, 4096));
    double start = seconds(CLOCK_THREAD_CPUTIME_ID);
    for (int i = 0; i < COUNT; i++) {
        check(cuMemAlloc_v2(&pointer, 4096));
        check(cuMemFree_v2(pointer));
    }
    printf("%f\n", (seconds(CLOCK_THREAD_CPUTIME_ID) - start) * 1e9 / COUNT);
}

int main(int count, char **words)
{
    void *context, *module;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    check(cuModuleLoadData(&module, "any"));
    check(cuModuleGetFunction(&kernel, module, "any"));
    if (count == 6 && strcmp(words[1], "run") == 0)
        run(atoi(words[2]), atoi(words[3]), atof(words[4]), atof(words[5]));
    else if (count == 3 && strcmp(words[1], "bursts") == 0)
        bursts(atoi(words[2]));
    else if (count == 3 && strcmp(words[1], "allocations") == 0)
        allocations(atoi(words[2]));
    else if (count == 2 && strcmp(words[1], "followed") == 0)
        followed_launches();
    else
        launches();
    return 0;
}
