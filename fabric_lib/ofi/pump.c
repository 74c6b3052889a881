// The hot path: posting pages, reading completions, counting, and sleeping when there is nothing to do.
// Nothing here assumes an order among writes.
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "../wait.h"
#include "core.h"

enum {
    BATCH = 64,              // completions in one read
    WINDOW = 8 << 20,        // bytes in flight on a rail: enough to fill it, and little for a fence to wait on
    LEAST_SHARE = 64 << 10,  // a job is not spread over rails in writes smaller than this
    MOST_PAGES = (1 << PAGE_BITS) - 1,
};

static void report(struct core *core, struct link *link, enum kind kind, int64_t value) {
    if (link->failed) return;
    link->failed = kind == FAILED || kind == UNAWAITED;
    core->events[core->event_count++] = (struct event){link->number, kind, value};
}

// A read adds at most one event for each completion, and posting at most one failure.
static bool has_room(const struct core *core) { return core->event_count + BATCH + 1 <= MAX_EVENTS; }

// The shm provider spins on locks that live in memory shared with the peer. A peer that froze or died while
// holding one would hang this thread, and all its other links. So the two sides take turns at calling the
// provider, and the side that does not get the turn goes on with something else.
static bool take_turn(struct link *link) {
    return !link->turn || (!__atomic_load_n(link->turn, __ATOMIC_RELAXED) &&
                           !__atomic_exchange_n(link->turn, 1, __ATOMIC_ACQUIRE));
}

static void end_turn(struct link *link) {
    if (link->turn) __atomic_store_n(link->turn, 0, __ATOMIC_RELEASE);
}

// Queues a job. It only copies the offsets, so Python keeps the GIL for it.
int fl_post(struct link *link, int64_t number, const struct region *source, const int64_t *starts,
            const struct remote *target, const int64_t *ends, size_t pages, size_t length, uint32_t tag,
            bool counted) {
    struct job *job = malloc(sizeof *job + 2 * pages * sizeof *starts);
    if (!job) return -FI_ENOMEM;
    *job = (struct job){
        .number = number, .source = source, .tag = tag, .counted = counted, .length = length, .pages = pages};
    memcpy(job->target, target, link->rails_in_use * sizeof *target);
    memcpy(job->offsets, starts, pages * sizeof *starts);
    memcpy(job->offsets + pages, ends, pages * sizeof *ends);
    *(link->jobs ? &link->last_job->next : &link->jobs) = job;
    link->last_job = job;
    if (!link->posting) link->posting = job;
    return 0;
}

// Posts the job's next pages as one write. Neighbours merge into a segment, on each side by itself.
static ssize_t post_write(struct core *core, struct link *link, int index, struct job *job) {
    struct rail *rail = &link->rails[index];
    const struct remote *target = &job->target[index];
    const size_t length = job->length;
    size_t limit = job->pages * length / link->rails_in_use;
    if (limit < LEAST_SHARE) limit = LEAST_SHARE;
    if (limit > core->op_bytes) limit = core->op_bytes;

    struct iovec from[MAX_SEGMENTS];
    struct fi_rma_iov to[MAX_SEGMENTS];
    void *descriptors[MAX_SEGMENTS];
    size_t froms = 0, tos = 0, pages = 0;
    do {
        char *start = job->source->address + job->offsets[job->posted + pages];
        const uint64_t end = target->base + job->offsets[job->pages + job->posted + pages];
        const bool from_joins = froms && (char *)from[froms - 1].iov_base + from[froms - 1].iov_len == start;
        const bool to_joins = tos && to[tos - 1].addr + to[tos - 1].len == end;
        if ((!from_joins && froms == core->segments) || (!to_joins && tos == core->segments)) break;
        if (!from_joins) {
            descriptors[froms] = fi_mr_desc(job->source->mrs[index]);
            from[froms++] = (struct iovec){start, 0};
        }
        if (!to_joins) to[tos++] = (struct fi_rma_iov){end, 0, target->key};
        from[froms - 1].iov_len += length;
        to[tos - 1].len += length;
        pages++;
    } while (job->posted + pages < job->pages && pages < MOST_PAGES && (pages + 1) * length <= limit);

    struct op *op = rail->free_ops;
    const struct fi_msg_rma message = {
        .msg_iov = from, .desc = descriptors, .iov_count = froms, .addr = rail->peer,
        .rma_iov = to, .rma_iov_count = tos, .context = op,
        .data = job->tag << PAGE_BITS | (job->counted ? pages : 0)};
    // Without FI_DELIVERY_COMPLETE, a completion only says that the source may be reused.
    // Without FI_REMOTE_CQ_DATA, shm would write straight into the peer, past any fence.
    const ssize_t status = fi_writemsg(rail->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA);
    if (status) return status;
    rail->free_ops = op->next_free;
    op->job = job;
    op->pages = pages;
    rail->bytes_in_flight += pages * length;
    job->posted += pages;
    if (job->posted == job->pages) link->posting = job->next;
    return 0;
}

// Deals writes to the rails in turn, until all are full.
static bool post_writes(struct core *core, struct link *link) {
    bool worked = false;
    for (int full = 0; link->posting && !link->failed && full < link->rails_in_use;) {
        const int index = link->next_rail;
        link->next_rail = (index + 1) % link->rails_in_use;
        const struct rail *rail = &link->rails[index];
        const bool open = rail->free_ops && rail->bytes_in_flight < WINDOW;
        const ssize_t status = open ? post_write(core, link, index, link->posting) : -FI_EAGAIN;
        if (status && status != -FI_EAGAIN) report(core, link, FAILED, -status);
        full = status ? full + 1 : 0;
        worked |= !status;
    }
    return worked;
}

// The caller greets first and the other side answers. After that each side knows that the other can be
// written to, and the provider's own connection is made before the first page needs it.
static void post_messages(struct core *core, struct link *link, struct rail *rail) {
    char *scratch = rail->nic->scratch;
    void *descriptor = fi_mr_desc(rail->nic->scratch_mr);
    ssize_t status = 0;
    while (rail->spent_count && !status) {
        void *context = rail->spent[rail->spent_count - 1];
        status = fi_recv(rail->ep, scratch + GREETING, GREETING, descriptor, FI_ADDR_UNSPEC, context);
        if (!status) rail->spent_count--;
    }
    if (rail->greeting_due && !status) {
        status = fi_send(rail->ep, scratch, GREETING, descriptor, rail->peer, &rail->greeting);
        rail->greeting_due = status != 0;
    }
    if (status && status != -FI_EAGAIN) report(core, link, FAILED, -status);
}

static void count(struct core *core, struct link *link, uint32_t immediate) {
    const uint32_t tag = immediate >> PAGE_BITS;
    const int32_t pages = immediate & MOST_PAGES;
    if (pages > link->awaited[tag]) report(core, link, UNAWAITED, tag);
    else if (pages && !(link->awaited[tag] -= pages)) report(core, link, ARRIVED, tag);
}

static void land(struct core *core, struct link *link, struct rail *rail, struct op *op) {
    struct job *job = op->job;
    rail->bytes_in_flight -= op->pages * job->length;
    op->next_free = rail->free_ops;
    rail->free_ops = op;
    job->landed += op->pages;
    if (job->landed == job->pages) report(core, link, LANDED, job->number);
    while ((job = link->jobs) && job->landed == job->pages) {
        link->jobs = job->next;
        free(job);
    }
}

static void complete(struct core *core, struct link *link, struct rail *rail, const struct fi_cq_data_entry *entry) {
    const struct fi_info *info = rail->nic->info;
    struct fi_context2 *context = entry->op_context;
    const bool receive = context >= rail->receives && context < rail->receives + MAX_RECEIVES;
    if (entry->flags & FI_REMOTE_WRITE) {
        // The context of an incoming write means something only where the write has used up a receive.
        if (receive && (info->mode | info->rx_attr->mode) & FI_RX_CQ_DATA) rail->spent[rail->spent_count++] = context;
        count(core, link, entry->data);
    } else if (receive) {
        rail->spent[rail->spent_count++] = context;
        if (rail->greeted) return;
        rail->greeted = true;
        rail->greeting_due = !link->caller;
        if (!--link->ungreeted) report(core, link, UP, 0);
    } else if (context != &rail->greeting) {
        land(core, link, rail, entry->op_context);
    }
}

static ssize_t read_completions(struct core *core, struct link *link, struct rail *rail) {
    struct fi_cq_data_entry entries[BATCH];
    const ssize_t got = fi_cq_read(rail->cq, entries, BATCH);
    for (ssize_t i = 0; i < got && !link->failed; i++) complete(core, link, rail, &entries[i]);
    if (got == -FI_EAVAIL) {
        // A newer library may know more fields than the headers that this was built with.
        struct { struct fi_cq_err_entry entry; char spare[64]; } error = {0};
        fi_cq_readerr(rail->cq, &error.entry, 0);
        report(core, link, FAILED, error.entry.err ? abs(error.entry.err) : FI_EOTHER);
    } else if (got < 0 && got != -FI_EAGAIN) {
        report(core, link, FAILED, -got);
    }
    return got;
}

static bool pump(struct core *core, struct link *link) {
    if (link->failed || !has_room(core) || !take_turn(link)) return false;
    bool worked = false;
    for (int i = 0; i < link->rails_in_use && !link->failed; i++) {
        // Leave nothing in the queue that has been confirmed to the peer: the next turn may be long in coming.
        ssize_t got = BATCH;
        for (int read = 0; got == BATCH && read <= MAX_OPS && has_room(core); read += BATCH) {
            got = read_completions(core, link, &link->rails[i]);
            post_messages(core, link, &link->rails[i]);
            worked |= got > 0;
        }
    }
    worked |= post_writes(core, link);
    end_turn(link);
    return worked;
}

static int take_events(struct core *core) {
    const int events = core->event_count;
    core->event_count = 0;
    return events;
}

// Counts what has already landed on a link. Returns the number of events; call again until there are none.
int fl_catch_up(struct core *core, struct link *link) {
    // More rounds than the peer can have had writes in flight, so a peer that keeps writing cannot hold us.
    for (int round = 0; round < 2 * MAX_OPS && !core->event_count; round++)
        if (!pump(core, link)) break;
    return take_events(core);
}

static bool safe_to_sleep(struct rail *rail) {
#if HEADER_VERSION < FI_VERSION(1, 18)
    if (rail->wait_set) return fi_wait(rail->wait_set, 0) == -FI_ETIMEDOUT;
#endif
    struct fid *queue = &rail->cq->fid;
    return !fi_trywait(rail->nic->fabric, &queue, 1);
}

// How long to sleep. Fills `core->fds` with what can end the sleep early.
static double plan_sleep(struct core *core, bool expecting, int *fd_count) {
    const double idle = now() - core->last_work;
    double sleep = 0.1;
    *fd_count = 1;
    if (idle < 50e-6) return 0;
    for (struct link *link = core->links; link; link = link->next) {
        const bool busy = link->jobs || link->ungreeted;
        for (int i = 0; i < link->rails_in_use; i++) {
            struct rail *rail = &link->rails[i];
            // A provider does not signal everything, such as that a connection is made or a queue has room.
            if (busy || rail->greeting_due) sleep = shorter(sleep, 1e-3);
            if (rail->wait_fd >= 0) {
                if (!safe_to_sleep(rail)) return 0;
                core->fds[(*fd_count)++] = (struct pollfd){rail->wait_fd, POLLIN, 0};
            } else if (busy || expecting) {
                // Nothing will wake us: spin while pages flow, then look less often the longer it is quiet.
                sleep = shorter(sleep, idle < 2e-3 ? 0 : idle < 1 ? NAP : 10 * NAP);
            }
        }
    }
    return sleep;
}

// Works until there are events or the wait is over. Returns the number of events.
int fl_run(struct core *core, const struct wait *wait, bool expecting) {
    const double deadline = now() + wait->timeout;
    for (;;) {
        bool worked = false;
        for (struct link *link = core->links; link; link = link->next) worked |= pump(core, link);
        if (worked) core->last_work = now();
        if (core->event_count || goal_reached(wait) || now() >= deadline) break;
        int fd_count;
        const double sleep = plan_sleep(core, expecting, &fd_count);
        if (!worked && !sleep) sched_yield();
        if (doze(wait, core->fds, fd_count, shorter(sleep, deadline - now()))) break;
    }
    return take_events(core);
}
