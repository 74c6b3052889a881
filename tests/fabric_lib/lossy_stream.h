// Compiled in front of the native core, this loses the second write without a word, as tcp does with the
// writes that were in a connection when it broke.
#include <rdma/fabric.h>
#include <rdma/fi_rma.h>

static inline ssize_t lossy_writemsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    static int calls;
    return ++calls == 2 ? 0 : fi_writemsg(ep, message, flags);
}

#define fi_writemsg lossy_writemsg
