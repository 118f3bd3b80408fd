/* The kernel's limit: dnspath's system calls and nothing else. Prints lookups a second. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 96, WAVE = 128 };

static char a[] = "\0\1\1\0\0\1\0\0\0\0\0\0\3api\7example\3com\0\0\1\0\1";
static char aaaa[] = "\0\2\1\0\0\1\0\0\0\0\0\0\3api\7example\3com\0\0\34\0\1";
static char buffer[2048];
static struct sockaddr_in server = {.sin_family = AF_INET};

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int connected_socket(void) {
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), on = 1;
    setsockopt(fd, IPPROTO_IP, IP_RECVERR, &on, sizeof on);
    if (connect(fd, (struct sockaddr *)&server, sizeof server)) perror("connect"), exit(1);
    return fd;
}

/* As engine/fresh_waves.py, which is what the benchmark's name takes. */
static long in_waves(double until_s) {
    struct iovec out[] = {{a, sizeof a - 1}, {aaaa, sizeof aaaa - 1}}, in = {buffer, sizeof buffer};
    struct mmsghdr queries[] = {{{0, 0, out, 1}}, {{0, 0, out + 1, 1}}}, replies[] = {{{0, 0, &in, 1}}, {{0, 0, &in, 1}}};
    long lookups = 0;
    for (int fds[WAVE]; now_s() < until_s; lookups += WAVE) {
        for (int i = 0; i < WAVE; i++) fds[i] = connected_socket();
        for (int i = 0; i < WAVE; i++) sendmmsg(fds[i], queries, 2, 0);
        for (int i = 0; i < WAVE; i++)
            for (int left = 2, count; left; left -= count > 0 ? count : 0)
                if ((count = recvmmsg(fds[i], replies, left, 0, 0)) < 0 && now_s() > until_s + 1)
                    fputs("a reply was lost\n", stderr), exit(1);
        close_range(fds[0], fds[WAVE - 1], 0);
    }
    return lookups;
}

/* As engine/shortcut.py, and as load generators usually do. */
static long with_epoll(double until_s) {
    int epoll = epoll_create1(0), in_flight = 0, replies[1024];
    struct epoll_event events[256];
    long lookups = 0;
    while (now_s() < until_s) {
        for (; in_flight < WINDOW; in_flight++) {
            int fd = connected_socket();
            epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
            send(fd, a, sizeof a - 1, 0);
            send(fd, aaaa, sizeof aaaa - 1, 0);
            replies[fd] = 0;
        }
        int count = epoll_wait(epoll, events, 256, 100);
        for (int i = 0; i < count; i++) {
            int fd = events[i].data.fd;
            while (replies[fd] < 2 && recv(fd, buffer, sizeof buffer, 0) > 0) replies[fd]++;
            if (replies[fd] == 2) close(fd), in_flight--, lookups++;
        }
    }
    return lookups;
}

int main(int argc, char **argv) {
    server.sin_port = htons(53);
    if (argc != 4 || !inet_pton(AF_INET, argv[2], &server.sin_addr))
        return puts("bare_loop waves|epoll ADDRESS SECONDS"), 1;
    double start_s = now_s();
    long lookups = (strcmp(argv[1], "epoll") ? in_waves : with_epoll)(start_s + atof(argv[3]));
    printf("%.0f\n", lookups / (now_s() - start_s));
}
