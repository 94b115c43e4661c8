#include "turns.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "agent.h"
#include "lanes.h"
#include "share.h"

#define SLICE (30 * MILLISECONDS)     /* of a contended card; the agent counts on it too */
#define IDLE (1500 * MICROSECONDS)    /* after this, a contended card is given up early */
#define DORMANT (100 * MILLISECONDS)  /* after this, the monitor stops looking */
#define OVERDRAFT (20 * MILLISECONDS) /* how far ahead of its limit a turn may run */
#define REMINDER (40 * MILLISECONDS)  /* between DRAINING messages */
#define STUCK (2000 * MILLISECONDS)   /* queued work may be waiting for a launch at the gate */
#define AGENT_SILENCE (1000 * MILLISECONDS)
#define RECONNECT (500 * MILLISECONDS)
#define NEVER INT64_MAX

static struct card {
    _Atomic bool is_open;
    _Atomic uint64_t entered, left; /* launches; they differ while one is under way */
    /* The rest needs `lock`. */
    enum { WITHOUT, ASKED, HOLDING, ENDING } turn;
    int waiters;
    bool is_contended, wants_more, was_busy, has_relented;
    uint64_t seen_left;
    int64_t granted_at, looked_at, active_at, reminded_at, ended_at, patience, used;
} cards[MAX_CARDS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER;
static int wake = -1, agent = -1;
static bool is_agent_present, is_exiting;
static int64_t heard_at, connect_at;

static void drop_agent(int64_t at)
{
    close(agent);
    agent = -1, is_agent_present = false, connect_at = at + RECONNECT;
    for (struct card *card = cards; card < cards + MAX_CARDS; card++) {
        card->is_contended = false;
        if (card->turn == ASKED)
            card->turn = WITHOUT;
    }
}

static void tell(int number, enum word word, int64_t nanoseconds, int64_t at)
{
    if (is_agent_present &&
        !agent_send(agent, (struct message){word, (uint32_t)number, nanoseconds}))
        drop_agent(at);
}

static void open_gate(struct card *card, int64_t at)
{
    card->looked_at = card->active_at = at;
    card->is_open = true;
    pthread_cond_broadcast(&opened);
}

static void start_turn(struct card *card, int64_t at)
{
    card->turn = HOLDING, card->granted_at = at, card->is_contended = false;
    open_gate(card, at);
}

static void end_turn(struct card *card, int64_t at)
{
    if (!card->is_open)
        card->looked_at = at;
    card->is_open = false;
    card->turn = ENDING, card->reminded_at = card->ended_at = at, card->patience = STUCK;
    card->wants_more = at - card->active_at < IDLE;
}

static void hear(struct message message, int64_t at)
{
    struct card *card = &cards[message.card];
    heard_at = at;
    if (message.word == GRANT && card->turn == ASKED) {
        start_turn(card, at);
    } else if (message.word == CONTENDED) {
        card->is_contended = true, card->used = 0;
    } else if (message.word == PRESENT && !is_agent_present) {
        is_agent_present = true;
        for (card = cards; card < cards + MAX_CARDS; card++)
            if (card->turn == HOLDING) /* taken while there was nobody to ask */
                end_turn(card, at);
    }
}

/* Charges the time since the last look, as far as the card was working for us. Returns whether
 * anything of ours is still under way. */
static bool look(int number, int64_t at)
{
    struct card *card = &cards[number];
    uint64_t left = card->left;
    bool is_launching = card->entered != left, is_busy = lanes_are_busy(number);
    int64_t used = (at - card->looked_at) * (card->was_busy + is_busy) / 2;
    if (used)
        share_charge_time(number, used, at);
    card->used += used, card->was_busy = is_busy;
    if (is_busy || is_launching || left != card->seen_left || card->waiters)
        card->active_at = at;
    card->looked_at = at, card->seen_left = left;
    return is_busy || is_launching;
}

/* Uneven, so that no program's rhythm can hide between two looks. */
static int64_t pause_between_looks(int64_t at)
{
    return 300 * MICROSECONDS +
           (int64_t)((uint64_t)at * 0x9e3779b97f4a7c15u >> 32) % (800 * MICROSECONDS);
}

/* Each of these returns how soon the card needs the monitor again. */

static int64_t tend_holding(int number, int64_t at)
{
    struct card *card = &cards[number];
    if (card->is_open)
        look(number, at);
    else if (card->waiters)
        open_gate(card, at);
    int64_t idle = at - card->active_at;
    if (share_debt(number, at) > OVERDRAFT ||
        (card->is_contended && (at - card->granted_at >= SLICE || idle >= IDLE))) {
        end_turn(card, at);
        return 0;
    }
    if (idle < DORMANT)
        return pause_between_looks(at);
    /* It keeps the turn, and the next launch wakes it. One may have slipped in just now. */
    card->is_open = false;
    if (card->entered == card->seen_left)
        return NEVER;
    card->seen_left = card->left;
    open_gate(card, at);
    return 0;
}

static int64_t tend_ending(int number, int64_t at)
{
    struct card *card = &cards[number];
    /* In case the work is STUCK, waiters get through at doubling intervals. Slow work still ends.
     */
    card->is_open = card->waiters && at - card->ended_at > card->patience;
    if (card->is_open) {
        card->has_relented = true;
        pthread_cond_broadcast(&opened);
    } else if (card->has_relented) {
        card->has_relented = false, card->patience = 2 * (at - card->ended_at);
    }
    if (look(number, at) || card->is_open) {
        if (at - card->reminded_at >= REMINDER) {
            card->reminded_at = at;
            tell(number, DRAINING, 0, at);
        }
        return 150 * MICROSECONDS;
    }
    /* Asking in the same message lets a share that is owed more keep the card. */
    bool asks = is_agent_present && (card->wants_more || card->waiters) && !share_debt(number, at);
    card->turn = asks ? ASKED : WITHOUT, heard_at = at;
    tell(number, asks ? DONE_AND_WANT : DONE, card->used, at);
    return 0;
}

static int64_t tend_without(int number, int64_t at)
{
    struct card *card = &cards[number];
    int64_t debt = share_debt(number, at);
    if (!card->waiters)
        return NEVER;
    if (debt)
        return debt < DORMANT ? debt : DORMANT; /* the limit may be raised meanwhile */
    if (is_agent_present) {
        card->turn = ASKED, heard_at = at;
        tell(number, WANT, 0, at);
    } else if (agent >= 0 && !connect_at) {
        return DORMANT; /* at the start, the agent gets time to answer */
    } else {
        start_turn(card, at);
    }
    return 0;
}

static int64_t tend(int64_t at)
{
    struct message message;
    int received = 0;
    while (agent >= 0 && (received = agent_receive(agent, &message)) > 0)
        hear(message, at);
    bool is_expected = agent >= 0 && !is_agent_present;
    int64_t soonest = NEVER;
    for (int number = 0; number < (int)limits->cards && number < MAX_CARDS; number++) {
        int64_t pause = cards[number].turn == HOLDING  ? tend_holding(number, at)
                        : cards[number].turn == ENDING ? tend_ending(number, at)
                        : cards[number].turn == ASKED  ? DORMANT
                                                       : tend_without(number, at);
        is_expected |= cards[number].turn == ASKED;
        soonest = pause < soonest ? pause : soonest;
    }
    /* An agent that is stopped or stuck must not stall the job. */
    if (agent >= 0 && (received < 0 || (is_expected && at - heard_at > AGENT_SILENCE))) {
        drop_agent(at);
        return 0;
    }
    if (agent < 0 && at >= connect_at) {
        agent = agent_connect();
        heard_at = at, connect_at = at + RECONNECT;
    }
    return !is_agent_present && soonest > RECONNECT ? RECONNECT : soonest;
}

static void *monitor(void *unused)
{
    prctl(PR_SET_NAME, "gpunode");
    prctl(PR_SET_TIMERSLACK, 1); /* or its looks would fall together with the program's wake-ups */
    pthread_mutex_lock(&lock);
    while (!is_exiting) {
        int64_t pause = tend(now());
        struct pollfd watched[] = {{.fd = wake, .events = POLLIN}, {.fd = agent, .events = POLLIN}};
        struct timespec timeout = {pause / (1000 * MILLISECONDS), pause % (1000 * MILLISECONDS)};
        pthread_mutex_unlock(&lock);
        eventfd_t count;
        if (ppoll(watched, 2, pause == NEVER ? NULL : &timeout, NULL) > 0 && watched[0].revents)
            eventfd_read(watched[0].fd, &count);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

/* The driver is about to be torn down. Whatever is launched from now on goes free. */
__attribute__((destructor)) static void stop_monitor(void)
{
    pthread_mutex_lock(&lock);
    is_exiting = true;
    pthread_cond_broadcast(&opened);
    pthread_mutex_unlock(&lock);
}

static bool start_monitor(void)
{
    if ((wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return false;
    agent = agent_connect(), heard_at = now();
    /* The thread must take none of the program's signals. */
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = pthread_create(&thread, NULL, monitor, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started)
        return pthread_detach(thread) == 0;
    close(wake), close(agent);
    wake = agent = -1;
    return false;
}

static bool wait_for_turn(struct card *card)
{
    int64_t start = now();
    int cancel;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
    pthread_mutex_lock(&lock);
    bool is_running = wake >= 0 || start_monitor();
    if (is_running) {
        card->waiters++;
        eventfd_write(wake, 1);
        while (!card->is_open && !is_exiting)
            pthread_cond_wait(&opened, &lock);
        card->waiters--;
        card->entered++;
    }
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel, NULL);
    ledger->throttled_nanoseconds += (uint64_t)(now() - start);
    return is_running;
}

/* It counts itself in before it looks at the gate, and the monitor closes the gate before it
 * counts. So either the launch sees the gate closed, or the monitor sees the launch. */
bool turns_enter(int number)
{
    struct card *card = &cards[number];
    card->entered++;
    if (card->is_open)
        return true;
    card->left++;
    return wait_for_turn(card);
}

void turns_leave(int number)
{
    cards[number].left++;
}

void turns_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    opened = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    if (wake >= 0)
        close(wake), close(agent);
    wake = agent = -1, is_agent_present = false, connect_at = 0;
    memset(cards, 0, sizeof cards);
    lanes_forget_after_fork();
}
