/* What CUDA programs are doing to the cards. Every process of one machine maps the file `load`:
 * the simulated libcuda writes it, and the simulated NVML reads it. */
#ifndef SIM_LOAD_H
#define SIM_LOAD_H

#include <stdatomic.h>
#include <time.h>

#include "answers.h"

/* A place runs one kernel at a time. A card is one, and so is each of its seven MIG slots. */
enum { PLACES_PER_CARD = 8, MOST_PLACES = 256 * PLACES_PER_CARD, MOST_USERS = 8192 };
enum { LOAD_FILE_SIZE = 1 << 20 }; /* as gpunode.sim makes it */

struct place {
    _Alignas(64) _Atomic u64 busy_until;
    _Atomic u64 booked; /* the length of all its kernels, past and future */
    _Atomic u64 memory;
};

/* One process on one place. It locks the file's byte at this entry's index while it lives. */
struct user {
    _Alignas(64) _Atomic u64 memory;
    atomic_uint place, contexts;
    atomic_bool is_taken;
};

struct load {
    atomic_uint user_count; /* no later entry was ever taken */
    struct place places[MOST_PLACES];
    struct user users[MOST_USERS];
};

/* Private to the process where the file is out of reach. */
struct load *load(void);

/* The pid behind an entry (0 in another namespace), or NOBODY. */
enum { NOBODY = -1 };
int pid_of(const struct user *user);

/* One thread at a time may call these. */
struct user *join(unsigned place);
void forget_the_dead(void);

static inline u64 now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (u64)time.tv_sec * 1000000000 + (u64)time.tv_nsec;
}

static inline u64 later(u64 one, u64 other)
{
    return one > other ? one : other;
}

/* A subtraction that stops at zero. */
static inline u64 less(u64 amount, u64 part)
{
    return later(amount, part) - part;
}

#endif
