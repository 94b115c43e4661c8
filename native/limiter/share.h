/* This process's share: the limits that the agent writes, and the ledger that all of the share's
 * processes write. Both are mapped files, whose layouts gpunode.shares.state knows too. */
#ifndef LIMITER_SHARE_H
#define LIMITER_SHARE_H

#include "base.h"

enum { MAX_CARDS = 16, MAX_PROCESSES = 1024, NO_CARD = -1, WHOLE = 1000 };

struct limits {
    _Atomic uint32_t is_alive;
    _Atomic uint32_t limit;  /* thousandths of each card's time */
    _Atomic uint64_t memory; /* bytes of each card */
    uint32_t cards, unused;
    char id[64], token[32];
    unsigned char uuids[MAX_CARDS][16];
};

/* A process owns a row of `memory` for as long as it holds the lock on that byte of the file. So
 * the kernel ends its claim, however it dies and in whichever pid namespace. */
struct ledger {
    _Atomic uint64_t gpu_nanoseconds, throttled_nanoseconds, refusals, rows;
    _Atomic int64_t paid_until[MAX_CARDS]; /* when the time used so far is within the limit */
    _Atomic uint64_t memory[MAX_PROCESSES][MAX_CARDS];
};

extern const struct limits *limits;
extern struct ledger *ledger;

/* Maps both files. False if the share is gone. */
bool share_open(void);
/* Also takes a row of the ledger. If it cannot, it says why, once. */
bool share_join(void);
void share_forget_after_fork(void);
/* The folder that holds the agent's socket, or -1. */
int share_open_socket_folder(void);

int share_card(const unsigned char uuid[16]);
uint64_t share_memory_used(int card);
bool share_reserve(int card, uint64_t bytes);
void share_refund(int card, uint64_t bytes);

void share_charge_time(int card, int64_t nanoseconds, int64_t at);
/* How long the share must stay off the card to be within its limit again. */
int64_t share_debt(int card, int64_t at);

#endif
