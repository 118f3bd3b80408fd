/* Real getaddrinfo calls on many threads. Prints successful lookups a second. */
#include <netdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 16 };
static atomic_long lookups;

static void *look_up(void *name) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    for (;;)
        if (!getaddrinfo(name, 0, &hints, &found)) freeaddrinfo(found), lookups++;
}

int main(int argc, char **argv) {
    if (argc != 3) return puts("glibc_threads NAME SECONDS"), 1;
    pthread_t thread;
    for (int i = 0; i < THREADS; i++) pthread_create(&thread, 0, look_up, argv[1]);
    usleep(atof(argv[2]) * 1e6);
    printf("%.0f\n", lookups / atof(argv[2]));
    fflush(stdout);
    _exit(0);
}
