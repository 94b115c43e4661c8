/* Taking turns on a card. Launches pass a gate, which a monitor thread opens and closes.
 *
 * The monitor measures GPU time by looking, at uneven moments, whether work of ours is unfinished.
 * That is exact on average, whatever the kernels' length and however the program synchronises. It
 * holds the share to its limit by itself, and asks the agent, if any, only whose turn it is. */
#ifndef LIMITER_TURNS_H
#define LIMITER_TURNS_H

#include "base.h"

/* Around each launch. `enter` waits for the turn, and fails only if the monitor cannot start. */
bool turns_enter(int card);
void turns_leave(int card);
void turns_forget_after_fork(void);

#endif
