/* What every file of the limiter needs. */
#ifndef LIMITER_BASE_H
#define LIMITER_BASE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))
#define MICROSECONDS 1000ll
#define MILLISECONDS 1000000ll

/* glibc 2.34 gave these new versions. The first ones keep the limiter loading in old images.
 * A sanitizer must see the calls under their usual names. */
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
#if defined(__x86_64__)
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5");
#else
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17");
#endif
FIRST_VERSION(dladdr)
FIRST_VERSION(dlopen)
FIRST_VERSION(dlsym)
FIRST_VERSION(pthread_create)
FIRST_VERSION(pthread_detach)
FIRST_VERSION(pthread_sigmask)
#endif

/* Nanoseconds. It is read without a system call. */
static inline int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MILLISECONDS + time.tv_nsec;
}

#endif
