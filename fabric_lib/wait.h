// Sleeping until a descriptor is ready or a GPU changes a word of host memory, which wakes nobody.
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define CELLS 2
#define NAP 30e-6

struct wait {
    int fd;
    double timeout;
    const int64_t *cells[CELLS];  // null if unused
    int64_t goals[CELLS];         // the wait ends when a cell reaches its goal
};

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline double shorter(double a, double b) { return a < b ? a : b; }

static inline bool goal_reached(const struct wait *wait) {
    for (int i = 0; i < CELLS; i++)
        if (wait->cells[i] && __atomic_load_n(wait->cells[i], __ATOMIC_ACQUIRE) >= wait->goals[i]) return true;
    return false;
}

// Sleeps for at most `seconds`. Returns whether the wait is over: `fds[0]` is ready, or a signal came.
static inline bool doze(const struct wait *wait, struct pollfd *fds, int count, double seconds) {
    for (int i = 0; i < CELLS; i++)
        if (wait->cells[i]) seconds = shorter(seconds, NAP);
    if (seconds < 0) seconds = 0;
    struct timespec span = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    fds[0] = (struct pollfd){wait->fd, POLLIN, 0};
    return ppoll(fds, count, &span, NULL) < 0 || fds[0].revents;
}
