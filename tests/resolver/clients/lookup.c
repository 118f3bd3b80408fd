/* Looks up each NAME TYPE pair on one thread, and prints a line for each: status, seconds, addresses.
   TYPE is a number, with 0 for both families. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netdb.h>
#include <resolv.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifndef EAI_NODATA
#define EAI_NODATA -5
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static const char *addresses(const char *name, int type, struct addrinfo **found) {
    struct addrinfo hints = {.ai_family = type == 1 ? AF_INET : type ? AF_INET6 : AF_UNSPEC, .ai_socktype = SOCK_STREAM};
    int error = getaddrinfo(name, NULL, &hints, found);
    if (!error) return "ok";
    *found = NULL;
    return error == EAI_NONAME ? "notfound" : error == EAI_NODATA ? "nodata" : error == EAI_AGAIN ? "again" : "error";
}

static const char *records(const char *name, int type) {
    static unsigned char reply[65535];
    if (res_search(name, 1, type, reply, sizeof reply) > 0) return "ok";
    return h_errno == HOST_NOT_FOUND ? "notfound" : h_errno == NO_DATA ? "nodata" : h_errno == TRY_AGAIN ? "again" : "error";
}

int main(int count, char **words) {
    for (int i = 1; i + 1 < count; i += 2) {
        int type = atoi(words[i + 1]);
        struct addrinfo *found = NULL;
        double start = now();
        const char *status = type <= 1 || type == 28 ? addresses(words[i], type, &found) : records(words[i], type);
        printf("%s %f", status, now() - start);
        for (; found; found = found->ai_next) {
            char text[64];
            getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST);
            printf(" %s", text);
        }
        puts("");
    }
}
