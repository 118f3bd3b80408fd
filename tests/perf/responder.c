/* The benchmarks' server: NXDOMAIN under .local, and one A or AAAA record for any other name, at the least cost. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

enum { BATCH = 64 };

int main(int argc, char **argv) {
    static unsigned char buffers[BATCH][600];
    static struct sockaddr_in peers[BATCH];
    static struct iovec vectors[BATCH];
    static struct mmsghdr messages[BATCH];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(53)};
    int server = socket(AF_INET, SOCK_DGRAM, 0), size = 8 << 20;
    if (setsockopt(server, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof size))
        setsockopt(server, SOL_SOCKET, SO_RCVBUF, &size, sizeof size);
    if (argc != 2 || !inet_pton(AF_INET, argv[1], &address.sin_addr) ||
        bind(server, (struct sockaddr *)&address, sizeof address))
        return perror("responder ADDRESS"), 1;
    puts("ready");
    fflush(stdout);
    for (;;) {
        for (int i = 0; i < BATCH; i++) {
            vectors[i] = (struct iovec){buffers[i], 512};
            messages[i].msg_hdr = (struct msghdr){&peers[i], sizeof peers[i], &vectors[i], 1, 0, 0, 0};
        }
        int count = recvmmsg(server, messages, BATCH, MSG_WAITFORONE, 0);
        for (int i = 0; i < count; i++) {
            unsigned char *message = buffers[i];
            unsigned end = 12 + strnlen((char *)message + 12, 255) + 5;
            int length = message[end - 3] == 28 ? 16 : 4;
            unsigned char record[28] = {0xc0, 12, 0, message[end - 3], 0, 1, 0, 0, 0, 30, 0, length};
            memcpy(record + 12, length == 4 ? "\xc0\x00\x02\x01" : "\x20\x01\x0d\xb8", 4);
            memcpy(message + 2, "\x85\x80\0\1\0\1\0\0\0\0", 10);
            memcpy(message + end, record, 12 + length);
            vectors[i].iov_len = end + 12 + length;
            if (!memcmp(message + end - 11, "\5local", 6)) message[3] |= 3, message[7] = 0, vectors[i].iov_len = end;
        }
        if (count > 0) sendmmsg(server, messages, count, 0);
    }
}
