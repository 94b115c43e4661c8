/* Loading, forking, and the lookup through which the CUDA runtime finds every other call. */
#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include "holdings.h"
#include "share.h"
#include "turns.h"

enum { MAX_DEVICES = 64 };

struct driver real;

static CUresult missing(void)
{
    return CUDA_ERROR_NOT_FOUND;
}

/* The child owns none of its parent's memory, turns or threads. */
static void forget_after_fork(void)
{
    share_forget_after_fork();
    contexts_forget_after_fork();
    holdings_forget_after_fork();
    turns_forget_after_fork();
}

__attribute__((constructor)) static void find_driver(void)
{
    void *driver = dlopen("libgpunode-cuda.so", RTLD_LAZY | RTLD_NOLOAD), *found;
#define HOOK(name, ...) \
    found = driver ? dlsym(driver, #name) : NULL; \
    real.name = found ? found : (void *)missing;
#define USE HOOK
#include "calls.def"
    pthread_atfork(NULL, NULL, forget_after_fork);
}

CUresult cuInit(unsigned flags)
{
    return share_join() ? real.cuInit(flags) : CUDA_ERROR_NOT_PERMITTED;
}

/* By address, so that the driver still chooses the version and the kind of default stream. */
static CUresult swap(CUresult result, void **function)
{
    if (result != CUDA_SUCCESS || !function)
        return result;
#define HOOK(name, ...) \
    if (*function == (void *)real.name) \
        *function = (void *)name;
#define USE(name, ...)
#include "calls.def"
    return result;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags)
{
    return swap(real.cuGetProcAddress(name, function, version, flags), function);
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    return swap(real.cuGetProcAddress_v2(name, function, version, flags, status), function);
}

int card_of_device(CUdevice device)
{
    static _Atomic int known[MAX_DEVICES]; /* the card + 1 */
    if (device < 0 || device >= MAX_DEVICES || !share_join())
        return NO_CARD;
    CUuuid uuid;
    /* Only the second version tells a MIG device from its card. */
    if (!known[device] && (real.cuDeviceGetUuid_v2(&uuid, device) == CUDA_SUCCESS ||
                           real.cuDeviceGetUuid(&uuid, device) == CUDA_SUCCESS))
        known[device] = share_card((unsigned char *)uuid.bytes) + 1;
    return known[device] - 1;
}
