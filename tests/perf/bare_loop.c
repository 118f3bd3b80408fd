/* The kernel's limit: the system calls of dnspath's fast path and nothing else. Prints lookups a second. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 96 };

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    static const char a[] = "\0\1\1\0\0\1\0\0\0\0\0\0\3api\7example\3com\0\0\1\0\1";
    static const char aaaa[] = "\0\2\1\0\0\1\0\0\0\0\0\0\3api\7example\3com\0\0\34\0\1";
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(53)};
    if (argc != 3 || !inet_pton(AF_INET, argv[1], &server.sin_addr)) return puts("bare_loop ADDRESS SECONDS"), 1;
    int epoll = epoll_create1(0), in_flight = 0, on = 1, replies[1024];
    long lookups = 0;
    char buffer[2048];
    struct epoll_event events[256];
    double start_s = now_s(), seconds = atof(argv[2]);
    while (now_s() - start_s < seconds) {
        for (; in_flight < WINDOW; in_flight++) {
            int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
            setsockopt(fd, IPPROTO_IP, IP_RECVERR, &on, sizeof on);
            if (connect(fd, (struct sockaddr *)&server, sizeof server)) return perror("connect"), 1;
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
    printf("%.0f\n", lookups / (now_s() - start_s));
}
