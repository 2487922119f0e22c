#include "linger.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static struct farewell {
    struct farewell *earlier;
    pid_t process;
    int socket, milliseconds;
    bool always, said;
    uint32_t bytes;
    char message[];
} *latest;

static void await_hangup(const struct farewell *f) {
    struct pollfd hangup = {f->socket, POLLIN, 0};
    char ignored;
    for (int ready; (ready = poll(&hangup, 1, f->milliseconds));) {
        const ssize_t read = ready < 0 ? -1 : recv(f->socket, &ignored, 1, MSG_DONTWAIT);
        if (!read || (read < 0 && errno != EINTR && errno != EAGAIN)) return;
    }
}

static bool say(const struct farewell *f) {
    return f->process == getpid() && send(f->socket, f->message, f->bytes, MSG_NOSIGNAL) >= 0;
}

void linger_now(int status) {
    for (struct farewell *f = latest; f; f = f->earlier) f->said = !f->always && !status && say(f);
    for (struct farewell *f; (f = latest); free(f)) {
        latest = f->earlier;
        if (f->said || (f->always && say(f))) await_hangup(f);
    }
}

static void exiting(int status, void *unused) {
    (void)unused;
    linger_now(status);
}

bool linger_at_exit(int socket, const char *message, uint32_t bytes, double seconds, bool always) {
    struct farewell *f = malloc(sizeof *f + bytes);
    if (!f || on_exit(exiting, NULL) || (socket = fcntl(socket, F_DUPFD_CLOEXEC, 0)) < 0)
        return free(f), false;
    *f = (struct farewell){latest, getpid(), socket, seconds < 0 ? -1 : (int)(1000 * seconds),
                           always, false, bytes};
    memcpy(f->message, message, bytes);
    latest = f;
    return true;
}
