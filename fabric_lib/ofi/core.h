// The native core's state. One thread uses it, and binding.py mirrors the structs that Python sees.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdint.h>

#define HEADER_VERSION FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)

enum {
    MAX_RAILS = 8,   // a rail is a link's endpoint on one NIC
    MAX_SEGMENTS = 4,
    MAX_OPS = 256,   // writes in flight on a rail
    MAX_RECEIVES = 256,
    MAX_EVENTS = 1024,
    TURN_STRIDE = 32,  // words, so that turns do not share a cache line
    GREETING = 8,    // bytes
    PAGE_BITS = 12,  // an immediate is `tag << PAGE_BITS | pages`
};

struct nic {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *scratch_mr;
    bool ordered;   // the provider promises that writes land in order, and has room to let us check
    size_t quick_bytes;  // writes up to this size take a faster path, which small pages should not merge out of
    char *scratch;  // what greetings are sent from and received into; nobody reads it
};

struct region {
    char *address;
    struct fid_mr *mrs[MAX_RAILS];
};

// How one NIC's peers name a region.
struct remote {
    uint64_t base, key;
};

// Pages of one length on their way from one region to another.
struct job {
    struct job *next;
    int64_t number;
    const struct region *source;
    struct remote target[MAX_RAILS];
    uint32_t tag;
    bool counted;
    size_t length, pages, dealt, landed;
    int64_t offsets[];  // `pages` in the source, then `pages` in the target
};

struct op {
    struct fi_context2 context;  // first, because its address is what a completion hands back
    struct op *next_free;
    struct job *job;
    size_t bytes, pages;  // `pages` of the job are known to have landed once this completes
};

// A rail's share of a job: pages `first` to `end`, of which those before `next` are posted.
struct stripe {
    struct job *job;
    size_t first, next, end;
};

struct rail {
    struct nic *nic;
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_wait *wait_set;  // for 1.17's `net` only
    fi_addr_t peer;
    int wait_fd;  // -1 where the provider has none
    bool greeting_due, greeted;
    int32_t *turn;  // see `take_turn`; null unless the provider shares locks with the peer
    struct stripe stripe;
    uint32_t sent, received;  // writes
    size_t bytes_in_flight;
    struct op ops[MAX_OPS], *free_ops;
    struct fi_context2 greeting, receives[MAX_RECEIVES], *spent[MAX_RECEIVES];
    int spent_count;  // receives that have to be posted (again)
};

struct link {
    struct link *next;
    int64_t number;
    int32_t *awaited;  // pages still to come, by tag; shared with Python
    bool caller, failed;
    int ungreeted;
    struct job *jobs, *last_job, *dealing;
    int rail_count, rails_in_use, next_rail;
    struct rail rails[];
};

enum kind { UP, LANDED, ARRIVED, UNAWAITED, FAILED };

struct event {
    int64_t link, kind, value;
};

struct core {
    struct nic nics[MAX_RAILS];
    int nic_count;
    size_t segments;      // the most in one write
    size_t stripe_bytes;  // the most in one stripe, unless a single page is larger
    struct link *links;
    struct pollfd *fds;
    int rail_count;
    double last_work;
    int event_count;
    struct event events[MAX_EVENTS];
};
