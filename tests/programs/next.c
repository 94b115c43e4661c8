/* A library that wraps getpid, as profilers wrap things. If RTLD_NEXT went by any caller but this
 * one, it would find the wrapper itself. */
#include <dlfcn.h>
#include <unistd.h>

pid_t getpid(void)
{
    pid_t (*next)(void) = dlsym(RTLD_NEXT, "getpid");
    return next == getpid ? -1 : next();
}
