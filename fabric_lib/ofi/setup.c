// Opening and closing: NICs, registered memory and each link's endpoints. Errors are negative fi_errno values.
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "core.h"

#define TRY(call) do { int status = (call); if (status) return status; } while (0)
#define CLOSE(object) do { if (object) fi_close(&(object)->fid); } while (0)

struct facts {
    const char *provider, *fabric, *domain;
    char pci[16];
    uint64_t largest_write, segments, reaches_gpu;
    struct fi_info *next;
};

// Lists what `provider` offers that we can work with. `host`, if given, is the address to bind.
int fl_discover(const char *provider, const char *host, bool gpu, struct fi_info **found) {
    struct fi_info *hints = fi_allocinfo();
    if (!hints) return -FI_ENOMEM;
    hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE | (gpu ? FI_HMEM : 0);
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | (gpu ? FI_MR_HMEM : 0);
    hints->domain_attr->cq_data_size = 4;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    // With a progress thread of the provider's own, closing an endpoint would race with it.
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    // Order is free on a stream or a queue. On a card it would cost the use of several paths.
    if (strcmp(provider, "efa") && strcmp(provider, "verbs")) hints->tx_attr->msg_order = FI_ORDER_RMA_WAW;
    uint32_t version = fi_version() < HEADER_VERSION ? fi_version() : HEADER_VERSION;
    int status = fi_getinfo(version, host, NULL, host ? FI_SOURCE : 0, hints, found);
    fi_freeinfo(hints);
    return status;
}

void fl_describe(struct fi_info *info, struct facts *facts) {
    const struct fi_tx_attr *tx = info->tx_attr;
    *facts = (struct facts){
        .provider = info->fabric_attr->prov_name,
        .fabric = info->fabric_attr->name,
        .domain = info->domain_attr->name,
        .largest_write = info->ep_attr->max_msg_size,
        .segments = tx->iov_limit < tx->rma_iov_limit ? tx->iov_limit : tx->rma_iov_limit,
        .reaches_gpu = (info->caps & FI_HMEM) != 0,
        .next = info->next,
    };
    if (info->nic && info->nic->bus_attr && info->nic->bus_attr->bus_type == FI_BUS_PCI) {
        const struct fi_pci_attr *pci = &info->nic->bus_attr->attr.pci;
        snprintf(facts->pci, sizeof facts->pci, "%04x:%02x:%02x.%x", pci->domain_id, pci->bus_id,
                 pci->device_id, pci->function_id);
    }
}

// `device` is -1 for host memory, and `dmabuf` is -1 to let the provider find its own way to a GPU.
static int register_on(struct nic *nic, void *address, size_t size, int device, int dmabuf, uint64_t access,
                       struct fid_mr **mr) {
    struct iovec span = {address, size};
    struct fi_mr_attr attr = {.mr_iov = &span, .iov_count = 1, .access = access};
    uint64_t flags = 0;
    if (device >= 0) {
        attr.iface = FI_HMEM_CUDA;
        attr.device.cuda = device;
    }
#ifdef FI_MR_DMABUF
    struct fi_mr_dmabuf buffer = {.fd = dmabuf, .len = size, .base_addr = address};
    if (dmabuf >= 0) {
        attr.dmabuf = &buffer;
        flags = FI_MR_DMABUF;
    }
#else
    if (dmabuf >= 0) return -FI_ENOSYS;
#endif
    // Where the key is ours to choose, a random one is of no use to a peer from an earlier life.
    const size_t key_size = nic->info->domain_attr->mr_key_size;
    if (getrandom(&attr.requested_key, key_size && key_size < 8 ? key_size : 8, 0) < 0) return -FI_EIO;
    return fi_mr_regattr(nic->domain, &attr, flags, mr);
}

struct core *fl_open(size_t segments, size_t stripe_bytes) {
    struct core *core = calloc(1, sizeof *core);
    if (!core || !(core->fds = malloc(sizeof *core->fds))) return free(core), NULL;
    core->segments = segments < MAX_SEGMENTS ? segments : MAX_SEGMENTS;
    core->stripe_bytes = stripe_bytes;
    return core;
}

const struct event *fl_events(const struct core *core) { return core->events; }

int fl_add_nic(struct core *core, const struct fi_info *info) {
    if (core->nic_count == MAX_RAILS) return -FI_ENOSPC;
    struct nic *nic = &core->nics[core->nic_count++];
    if (!(nic->info = fi_dupinfo(info)) || !(nic->scratch = aligned_alloc(4096, 4096))) return -FI_ENOMEM;
    memset(nic->scratch, 0, 4096);
    nic->ordered = info->tx_attr->msg_order & FI_ORDER_RMA_WAW && info->domain_attr->cq_data_size >= 8;
    if (!strcmp(info->fabric_attr->prov_name, "shm") && fi_version() >= FI_VERSION(2, 0))
        nic->quick_bytes = info->tx_attr->inject_size;
    // Providers size their buffer pools by these, and an endpoint here has a single peer.
    if (nic->info->tx_attr->size > 2 * MAX_OPS) nic->info->tx_attr->size = 2 * MAX_OPS;
    if (nic->info->rx_attr->size > 2 * MAX_RECEIVES) nic->info->rx_attr->size = 2 * MAX_RECEIVES;
    TRY(fi_fabric(nic->info->fabric_attr, &nic->fabric, NULL));
    TRY(fi_domain(nic->fabric, nic->info, &nic->domain, NULL));
    return register_on(nic, nic->scratch, 4096, -1, -1, FI_SEND | FI_RECV, &nic->scratch_mr);
}

void fl_deregister(struct region *region) {
    for (int i = 0; i < MAX_RAILS; i++) CLOSE(region->mrs[i]);
    free(region);
}

int fl_register(struct core *core, void *address, size_t size, int device, int dmabuf, struct remote *remotes,
                struct region **result) {
    struct region *region = calloc(1, sizeof *region);
    if (!region) return -FI_ENOMEM;
    region->address = address;
    for (int i = 0; i < core->nic_count; i++) {
        struct nic *nic = &core->nics[i];
        struct fid_mr *mr;
        int status = register_on(nic, address, size, device, dmabuf, FI_WRITE | FI_REMOTE_WRITE, &mr);
        if (status) return fl_deregister(region), status;
        region->mrs[i] = mr;
        const bool by_address = nic->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
        remotes[i] = (struct remote){by_address ? (uintptr_t)address : 0, fi_mr_key(mr)};
    }
    *result = region;
    return 0;
}

static int open_queue(struct rail *rail) {
    // A NIC reports incoming writes whether or not we are reading, so there is room for a long burst.
    struct fi_cq_attr attr = {.size = 16384, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};
#if HEADER_VERSION < FI_VERSION(1, 18)
    // This provider's fi_trywait never clears the descriptor. fi_wait does, given a wait set of our own.
    if (!strcmp(rail->nic->info->fabric_attr->prov_name, "net")) {
        TRY(fi_wait_open(rail->nic->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &rail->wait_set));
        attr.wait_obj = FI_WAIT_SET;
        attr.wait_set = rail->wait_set;
    }
#endif
    const bool efa = !strcmp(rail->nic->info->fabric_attr->prov_name, "efa");  // few versions can wait
    if (!efa && !fi_cq_open(rail->nic->domain, &attr, &rail->cq, NULL)) {
        if (fi_control(&rail->cq->fid, FI_GETWAIT, &rail->wait_fd)) rail->wait_fd = -1;
        return 0;
    }
    rail->cq = NULL;
    attr.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(rail->nic->domain, &attr, &rail->cq, NULL);
}

// Keeps the provider on the NIC: its shortcuts within a host use CUDA IPC, which cuMem memory does not have.
// Providers without such shortcuts do not know the options, so the results do not matter.
static void forbid_shortcuts(struct rail *rail) {
    const bool no __attribute__((unused)) = false;
    if (strcmp(rail->nic->info->fabric_attr->prov_name, "efa")) return;
#if HEADER_VERSION >= FI_VERSION(1, 18)
    fi_setopt(&rail->ep->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &no, sizeof no);
#endif
#if HEADER_VERSION >= FI_VERSION(1, 21)
    fi_setopt(&rail->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &no, sizeof no);
#endif
}

static int open_rail(struct rail *rail) {
    const struct fi_info *info = rail->nic->info;
    struct fi_av_attr table = {.type = FI_AV_TABLE, .count = 2};
    TRY(open_queue(rail));
    TRY(fi_av_open(rail->nic->domain, &table, &rail->av, NULL));
    TRY(fi_endpoint(rail->nic->domain, rail->nic->info, &rail->ep, NULL));
    TRY(fi_ep_bind(rail->ep, &rail->av->fid, 0));
    TRY(fi_ep_bind(rail->ep, &rail->cq->fid, FI_TRANSMIT | FI_RECV));
    forbid_shortcuts(rail);
    TRY(fi_enable(rail->ep));
    for (size_t i = 0; i < MAX_OPS && i < info->tx_attr->size; i++) {
        rail->ops[i].next_free = rail->free_ops;
        rail->free_ops = &rail->ops[i];
    }
    const size_t receives = (info->mode | info->rx_attr->mode) & FI_RX_CQ_DATA ? MAX_RECEIVES : 1;
    for (size_t i = 0; i < receives && i < info->rx_attr->size; i++)
        rail->spent[rail->spent_count++] = &rail->receives[i];
    return 0;
}

// This is the fence. Closing a memory region is not one: on tcp, a write under way goes on landing.
// The queue goes with its endpoint, so that no completion outlives its link.
void fl_close_link(struct core *core, struct link *link) {
    for (struct link **at = &core->links; *at; at = &(*at)->next)
        if (*at == link) {
            *at = link->next;
            break;
        }
    for (int i = 0; i < link->rail_count; i++) {
        struct rail *rail = &link->rails[i];
        if (rail->ep && fi_close(&rail->ep->fid)) {
            fputs("fabric_lib: an endpoint cannot be closed, so its peer cannot be fenced\n", stderr);
            abort();
        }
        CLOSE(rail->av);
        CLOSE(rail->cq);
        CLOSE(rail->wait_set);
    }
    for (struct job *job = link->jobs, *next; job; job = next) {
        next = job->next;
        free(job);
    }
    core->rail_count -= link->rail_count;
    free(link);
}

int fl_open_link(struct core *core, int64_t number, int32_t *awaited, int32_t *turns, struct link **result) {
    const int rails = core->nic_count;
    struct pollfd *fds = realloc(core->fds, (1 + core->rail_count + rails) * sizeof *fds);
    if (!fds) return -FI_ENOMEM;
    core->fds = fds;
    struct link *link = calloc(1, sizeof *link + rails * sizeof *link->rails);
    if (!link) return -FI_ENOMEM;
    *link = (struct link){.number = number, .awaited = awaited, .rail_count = rails};
    core->rail_count += rails;
    for (int i = 0; i < rails; i++) {
        link->rails[i].nic = &core->nics[i];
        link->rails[i].wait_fd = -1;
        link->rails[i].turn = turns ? turns + i * TURN_STRIDE : NULL;
        int status = open_rail(&link->rails[i]);
        if (status) return fl_close_link(core, link), status;
    }
    *result = link;
    return 0;
}

int fl_name(struct link *link, int rail, char *name, size_t *size) {
    return fi_getname(&link->rails[rail].ep->fid, name, size);
}

// Points the first `rails` rails at the peer's. The link then greets on each, and reports UP.
int fl_join(struct core *core, struct link *link, const char **names, int rails, bool caller) {
    for (int i = 0; i < rails; i++) {
        struct rail *rail = &link->rails[i];
        if (fi_av_insert(rail->av, names[i], 1, &rail->peer, 0, NULL) != 1) return -FI_EADDRNOTAVAIL;
        rail->greeting_due = caller;
    }
    link->caller = caller;
    link->ungreeted = link->rails_in_use = rails;
    link->next = core->links;
    core->links = link;
    return 0;
}

// Links and regions are closed first.
void fl_close(struct core *core) {
    for (int i = 0; i < core->nic_count; i++) {
        struct nic *nic = &core->nics[i];
        CLOSE(nic->scratch_mr);
        CLOSE(nic->domain);
        CLOSE(nic->fabric);
        fi_freeinfo(nic->info);
        free(nic->scratch);
    }
    free(core->fds);
    free(core);
}
