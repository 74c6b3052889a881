// Copies scattered pages. A block takes `group` small pages, or one `slice` of a large page.
// `places` holds a source and a target address for each page. It is pinned host memory, so it is read once.

constexpr unsigned THREADS = 256, DEPTH = 4;

template <typename Word>
__device__ void scatter(const ulonglong2* places, unsigned pages, unsigned group, unsigned long long length,
                        unsigned slice) {
    __shared__ ulonglong2 mine[THREADS];
    const unsigned first = blockIdx.x * group, count = min(group, pages - first);
    if (threadIdx.x < count) mine[threadIdx.x] = places[first + threadIdx.x];
    __syncthreads();

    const unsigned long long start = (unsigned long long)blockIdx.y * slice;
    const unsigned words = min((unsigned long long)slice, length - start) / sizeof(Word);
    const unsigned total = count * words;
    for (unsigned base = threadIdx.x; base < total; base += THREADS * DEPTH) {
        // All loads come before the first store, so that several are in flight for each thread.
        Word held[DEPTH];
#pragma unroll
        for (unsigned k = 0; k < DEPTH; k++) {
            const unsigned i = base + k * THREADS;
            if (i < total) held[k] = __ldcs((const Word*)(mine[i / words].x + start) + i % words);
        }
#pragma unroll
        for (unsigned k = 0; k < DEPTH; k++) {
            const unsigned i = base + k * THREADS;
            if (i < total) __stcs((Word*)(mine[i / words].y + start) + i % words, held[k]);
        }
    }
}

extern "C" __global__ void scatter_aligned(const ulonglong2* places, unsigned pages, unsigned group,
                                           unsigned long long length, unsigned slice) {
    scatter<uint4>(places, pages, group, length, slice);
}

extern "C" __global__ void scatter_bytes(const ulonglong2* places, unsigned pages, unsigned group,
                                         unsigned long long length, unsigned slice) {
    scatter<unsigned char>(places, pages, group, length, slice);
}
