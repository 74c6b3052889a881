// The local fabric's wait. It is native so that watching a GPU never takes the GIL.
#include "wait.h"

void fl_wait(const struct wait *wait) {
    struct pollfd fd;
    const double deadline = now() + wait->timeout;
    while (!goal_reached(wait) && !doze(wait, &fd, 1, deadline - now()) && now() < deadline) {}
}
