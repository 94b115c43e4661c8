/* Follows the work that this process has queued, without ever synchronising it.
 *
 * Each stream has a lane, whose event is recorded again after each launch. So another thread can
 * tell at any moment whether the GPU is working for us. */
#ifndef LIMITER_LANES_H
#define LIMITER_LANES_H

#include "driver.h"

struct lane {
    _Atomic uintptr_t stream;
    int card;
    CUevent events[2]; /* the end of the current batch of launches, and of the one before */
    _Atomic unsigned current, left, batch;
    _Atomic int64_t batch_started;
    _Atomic bool may_be_busy; /* set by a launch, and cleared by the monitor before it asks */
};

/* NULL, with the reason in `error`, if the stream's work cannot be followed. */
struct lane *lane_of(CUcontext context, CUstream stream, CUresult *error);
/* Before a launch: keeps the queue to a few milliseconds, so that a turn can end on time. */
void lane_wait_for_room(struct lane *lane);
void lane_record(struct lane *lane, CUstream stream);

/* For the monitor's thread. */
bool lanes_are_busy(int card);

/* Runs `end`, and forgets the context if that says that it has ended. Its events die with it. */
CUresult lanes_end_context(CUcontext context, CUresult (*end)(void *, bool *), void *argument);
void lanes_forget_after_fork(void);

#endif
