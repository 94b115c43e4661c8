/* Runs a kernel, prints the card's size and the result of asking for 1 GiB, and keeps 1 MiB until
 * its input ends. Unless it is LINKED: probe LIBRARY dlsym|lookup */
#include <dlfcn.h>
#include <string.h>

#include "check.h"

#define TEXT(name) #name
#ifdef LINKED
#define FIND(name) name
#else
/* TEXT sees the name once cuda.h has added its version. */
#define FIND(name) ((__typeof__(&name))find(arguments, #name, TEXT(name)))

static void *find(char **arguments, const char *name, const char *symbol)
{
    void *driver = dlopen(arguments[1], RTLD_NOW), *found;
    CHECK(driver);
    if (strcmp(arguments[2], "dlsym") == 0)
        return dlsym(driver, symbol);
    /* Like the CUDA runtime, it looks up the lookup first. */
    __typeof__(&cuGetProcAddress) lookup = dlsym(driver, "cuGetProcAddress_v2");
    OK(lookup("cuGetProcAddress", (void **)&lookup, 12000, 0, NULL));
    OK(lookup(name, &found, 12000, 0, NULL));
    return found;
}
#endif

int main(int count, char **arguments)
{
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr pointer;
    size_t total;
    OK(FIND(cuInit)(0));
    OK(FIND(cuDevicePrimaryCtxRetain)(&context, 0));
    OK(FIND(cuCtxSetCurrent)(context));
    OK(FIND(cuModuleLoadData)(&module, "any"));
    OK(FIND(cuModuleGetFunction)(&kernel, module, "any"));
    OK(FIND(cuLaunchKernel)(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    OK(FIND(cuDeviceTotalMem)(&total, 0));
    FIND(cuMemAlloc)(&pointer, 1 << 20);
    printf("%zu %d\n", total, FIND(cuMemAlloc)(&pointer, 1 << 30));
    fflush(stdout);
    while (getchar() != EOF) {
    }
}
