/* The real libcuda, which this library has as a dependency under a private name. Whatever is not
 * hooked resolves there by itself. */
#ifndef LIMITER_DRIVER_H
#define LIMITER_DRIVER_H

#include "base.h"
#include "cuda_types.h"

#define HOOK(name, ...) EXPORT CUresult name(__VA_ARGS__);
#define USE(name, ...)
#include "calls.def"

/* A call that the driver lacks answers CUDA_ERROR_NOT_FOUND. */
extern struct driver {
#define HOOK(name, ...) CUresult (*name)(__VA_ARGS__);
#define USE HOOK
#include "calls.def"
} real;

/* The share's number for a device, or NO_CARD. */
int card_of_device(CUdevice device);
void contexts_forget_after_fork(void);

#endif
