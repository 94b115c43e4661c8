#include "load.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(sizeof(struct load) <= LOAD_FILE_SIZE, "the file is too small");

enum { ROSTER = MOST_USERS }; /* the byte whose lock guards taking and freeing entries */

static struct load private, *state = &private;
static int file = -1; /* never closed, which would drop all of the process's locks */

static void map_file(void)
{
    char path[sizeof stamp.folder + 16];
    snprintf(path, sizeof path, "%s/load", (const char *)stamp.folder);
    if ((file = open(path, O_RDWR | O_CLOEXEC)) < 0 || lseek(file, 0, SEEK_END) < LOAD_FILE_SIZE)
        return;
    void *shared = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared != MAP_FAILED)
        state = shared;
}

struct load *load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_file);
    return state;
}

int pid_of(const struct user *user)
{
    if (!user->is_taken)
        return NOBODY;
    if (state == &private)
        return getpid();
    /* Unlike F_GETLK, this sees the caller's own locks too. */
    struct flock lock = {.l_type = F_WRLCK, .l_start = user - state->users, .l_len = 1};
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_pid : NOBODY;
}

static void set_lock(off_t byte, short type)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    while (state != &private && fcntl(file, F_SETLKW, &lock) != 0 && errno == EINTR)
        continue;
}

static void sweep(void)
{
    for (struct user *user = state->users; user < state->users + state->user_count; user++)
        if (user->is_taken && pid_of(user) == NOBODY) {
            state->places[user->place].memory -= atomic_exchange(&user->memory, 0);
            user->is_taken = 0;
        }
}

void forget_the_dead(void)
{
    set_lock(ROSTER, F_WRLCK);
    sweep();
    set_lock(ROSTER, F_UNLCK);
}

/* Drops the queue of a killed program, or of an earlier boot, whose clock was another. */
static void clear_if_deserted(unsigned index)
{
    for (struct user *user = state->users; user < state->users + state->user_count; user++)
        if (user->is_taken && user->place == index)
            return;
    struct place *place = &state->places[index];
    place->booked -= less(atomic_exchange(&place->busy_until, 0), now());
    place->memory = 0;
}

struct user *join(unsigned place)
{
    struct user *users = load()->users;
    set_lock(ROSTER, F_WRLCK);
    sweep();
    clear_if_deserted(place);
    unsigned index = 0;
    while (index < MOST_USERS && users[index].is_taken)
        index++;
    if (index < MOST_USERS) {
        set_lock(index, F_WRLCK);
        state->user_count = (unsigned)later(state->user_count, index + 1);
        users[index].place = place;
        users[index].contexts = 0;
        users[index].is_taken = 1;
    }
    set_lock(ROSTER, F_UNLCK);
    return index < MOST_USERS ? &users[index] : NULL;
}
