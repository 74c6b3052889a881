// The baseline: a bare libfabric write loop between two processes, spinning on both sides.
// usage: bare_write PROVIDER POOL_BYTES PAGES_PER_WRITE. Reads page lengths, and prints bytes a second for each.
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define CHECK(ok) do { if (!(ok)) { fprintf(stderr, "bare_write: %s failed\n", #ok); exit(1); } } while (0)
enum { IN_FLIGHT = 128 };

static struct fid_ep *ep;
static struct fid_cq *cq;
static char *pool;
static fi_addr_t peer;
static struct { char name[256]; uint64_t base, key; } ours, theirs;

static void open_endpoint(const char *provider, size_t size, int side) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_mr *mr;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    const char *host = strcmp(provider, "shm") ? "127.0.0.1" : NULL;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), host, NULL, host ? FI_SOURCE : 0, hints, &info));
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){.size = 16384, .format = FI_CQ_FORMAT_DATA}, &cq, NULL));
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    CHECK(!fi_endpoint(domain, info, &ep, NULL) && !fi_ep_bind(ep, &av->fid, 0));
    CHECK(!fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(ep));

    const int fd = memfd_create("pool", 0);
    CHECK(!ftruncate(fd, size) && (pool = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != MAP_FAILED);
    for (size_t i = 0; i < size / 8; i++) ((uint64_t *)pool)[i] = i * 0x9E3779B97F4A7C15;
    CHECK(!fi_mr_reg(domain, pool, size, FI_WRITE | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    ours.base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)pool : 0;
    ours.key = fi_mr_key(mr);
    CHECK(!fi_getname(&ep->fid, ours.name, &(size_t){sizeof ours.name}));
    CHECK(write(side, &ours, sizeof ours) > 0 && read(side, &theirs, sizeof theirs) > 0);
    CHECK(fi_av_insert(av, theirs.name, 1, &peer, 0, NULL) == 1);
}

static size_t completions(void) {
    struct fi_cq_data_entry entries[64];
    const ssize_t got = fi_cq_read(cq, entries, 64);
    CHECK(got > 0 || got == -FI_EAGAIN);
    return got > 0 ? got : 0;
}

static size_t *shuffled(size_t count) {
    size_t *order = calloc(count, sizeof *order);
    for (size_t i = 0; i < count; i++) {
        const size_t other = random() % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double send_pool(size_t size, size_t length, size_t batch, int side) {
    size_t writes = size / length / batch, *from = shuffled(size / length), *to = shuffled(size / length);
    CHECK(write(side, &writes, sizeof writes) > 0 && read(side, &writes, sizeof writes) > 0);
    const double started = now();
    for (size_t posted = 0, done = 0; done < writes; done += completions())
        for (; posted < writes && posted - done < IN_FLIGHT; posted++) {
            struct iovec sources[4];
            struct fi_rma_iov targets[4];
            for (size_t i = 0; i < batch; i++) {
                sources[i] = (struct iovec){pool + from[posted * batch + i] * length, length};
                targets[i] = (struct fi_rma_iov){theirs.base + to[posted * batch + i] * length, length, theirs.key};
            }
            const struct fi_msg_rma message = {sources, NULL, batch, peer, targets, batch, NULL, 1};
            const ssize_t status = fi_writemsg(ep, &message, FI_COMPLETION | FI_REMOTE_CQ_DATA);
            if (status == -FI_EAGAIN) break;
            CHECK(!status);
        }
    // Only the receiver's count shows arrival.
    while (recv(side, &writes, sizeof writes, MSG_DONTWAIT) < 0) completions();
    const double seconds = now() - started;
    free(from), free(to);
    return size / seconds;
}

int main(int argc, char **argv) {
    int sides[2];
    CHECK(argc == 4 && atoi(argv[3]) >= 1 && atoi(argv[3]) <= 4 && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sides));
    const int receiving = !fork(), side = sides[receiving];
    close(sides[!receiving]);
    size_t size = atol(argv[2]), number;
    open_endpoint(argv[1], size, side);
    while (receiving && read(side, &number, sizeof number) > 0) {
        CHECK(write(side, &number, sizeof number) > 0);
        for (size_t arrived = 0; arrived < number;) arrived += completions();
        CHECK(write(side, &number, sizeof number) > 0);
    }
    while (!receiving && scanf("%zu", &number) == 1) {
        printf("rate %f\n", send_pool(size, number, atoi(argv[3]), side));
        fflush(stdout);
    }
    return fi_close(&ep->fid);
}
