#include "agent.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "share.h"

static bool send_whole(int connection, const void *data, size_t size)
{
    return send(connection, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

int agent_connect(void)
{
    /* Through its folder, since the whole path may be too long for an address. */
    int folder = share_open_socket_folder();
    if (folder < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
    int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connection >= 0 && (connect(connection, (struct sockaddr *)&address, sizeof address) != 0 ||
                            !send_whole(connection, limits->token, sizeof limits->token))) {
        close(connection);
        connection = -1;
    }
    close(folder);
    return connection;
}

bool agent_send(int connection, struct message message)
{
    return send_whole(connection, &message, sizeof message);
}

int agent_receive(int connection, struct message *message)
{
    ssize_t size = recv(connection, message, sizeof *message, 0);
    if (size < 0 && errno == EAGAIN)
        return 0;
    return size == sizeof *message && message->card < MAX_CARDS ? 1 : -1;
}
