/* Sends numbered packets through an outbox, to a kernel that refuses long batches.
 *
 * Arguments: the errno, the most packets that a call may have, and how many to send, twice.
 * Output: a line for each call, with its errno and its packets' numbers. */
#include <stdio.h>

#define sendmsg refusing_sendmsg
#include "batch.h"

enum { PACKET_BYTES = 144 };

static int refusal;
static size_t most;

ssize_t refusing_sendmsg(int socket, const struct msghdr *message, int flags) {
    const uint8_t *data = message->msg_iov->iov_base;
    const size_t length = message->msg_iov->iov_len;
    const size_t segment = message->msg_controllen ? *(uint16_t *)CMSG_DATA(CMSG_FIRSTHDR(message)) : length;
    if (segment != PACKET_BYTES) abort();
    const int error = length > most * segment ? refusal : 0;
    printf("%d", error);
    for (size_t at = 0; at < length; at += segment) printf(" %d", data[at]);
    printf("\n");
    return (errno = error) ? -1 : (ssize_t)length;
}

int main(int count, char **arguments) {
    static int32_t error;
    static union address to;
    static struct outbox out = {.segments = BATCH_SEGMENTS, .error = &error};
    refusal = atoi(arguments[1]);
    most = (size_t)atoi(arguments[2]);
    for (int batch = 0, number = 0; batch < 2; batch++) {
        for (int i = 0; i < atoi(arguments[3]); i++)
            memset(outbox_next(&out, &to, PACKET_BYTES), number++, PACKET_BYTES);
        outbox_flush(&out);
    }
    return error;
}
