// Compiled in front of the fabric's native core, this prints the segments of each write that is posted.
#include <rdma/fabric.h>
#include <rdma/fi_rma.h>
#include <stdio.h>

static inline ssize_t loud_writemsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    const ssize_t status = fi_writemsg(ep, message, flags);
    for (size_t i = 0; !status && i < message->rma_iov_count; i++)
        fprintf(stderr, "segment of %zu bytes\n", message->rma_iov[i].len);
    return status;
}

#define fi_writemsg loud_writemsg
