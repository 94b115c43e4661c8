/* The connection to the agent, which says whose turn it is: see gpunode.shares.turns. */
#ifndef LIMITER_AGENT_H
#define LIMITER_AGENT_H

#include "base.h"

enum word {
    /* To the agent, after the share's token. */
    WANT = 1,
    DRAINING, /* the turn is over, but a kernel of ours is still running */
    DONE,     /* with the GPU time used since the card became CONTENDED */
    DONE_AND_WANT,
    /* From the agent. */
    PRESENT, /* in answer to the token, and now and then to those who wait */
    GRANT,   /* for as long as nobody else wants the card */
    CONTENDED,
};

struct message {
    uint32_t word, card;
    int64_t nanoseconds;
};

/* The socket, or -1. None of these calls blocks. */
int agent_connect(void);
bool agent_send(int socket, struct message message);
/* 1 for a message, 0 for none yet, and -1 if the agent has gone. */
int agent_receive(int socket, struct message *message);

#endif
