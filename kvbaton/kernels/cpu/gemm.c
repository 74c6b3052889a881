/* out[token][output] = x[token] . weights[output], for a few tokens. Tokens lie across the vector lanes, so the
 * weights are read once, in order, as they are stored. */

#include <stdint.h>
#include <string.h>

/* Twelve sums, two vectors of inputs and a weight fill AVX2's sixteen registers. */
enum { ROWS = 6, LANES = 8, TOKENS = 2 * LANES };
typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));

static inline void multiply(const float *rows, const lanes *inputs, int64_t k, float out[ROWS][TOKENS]) {
    lanes sums[ROWS][2] = {0};
    for (int64_t input = 0; input < k; input++) {
        __builtin_prefetch(rows + ROWS * (k + input));
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
            sums[row][0] += rows[row * k + input] * inputs[2 * input];
            sums[row][1] += rows[row * k + input] * inputs[2 * input + 1];
        }
    }
    memcpy(out, sums, sizeof sums);
}

/* A lone token would leave all lanes but one empty, so its inputs lie across them instead. */
static void gemv(const float *x, const float *weights, float *out, int64_t n, int64_t k, int threads) {
#pragma omp parallel for num_threads(threads) schedule(guided, 64)
    for (int64_t row = 0; row < n; row++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(4 * LANES)
        for (int64_t input = 0; input < k; input++)
            sum += weights[row * k + input] * x[input];
        out[row] = sum;
    }
}

/* `n` is at least ROWS. `columns` is scratch, as large as `x` with its tokens padded to TOKENS. */
void gemm(const float *x, const float *weights, float *out, float *columns, int64_t m, int64_t n, int64_t k, int threads) {
    if (m == 1) {
        gemv(x, weights, out, n, k, threads);
        return;
    }
    for (int64_t token = 0; token < (m + TOKENS - 1) / TOKENS * TOKENS; token++)
        for (int64_t input = 0; input < k; input++)
            columns[(token / TOKENS * k + input) * TOKENS + token % TOKENS] =
                token < m ? x[token * k + input] : 0;

#pragma omp parallel for num_threads(threads) schedule(guided, 8)
    for (int64_t top = 0; top < n; top += ROWS) {
        int64_t first = top + ROWS > n ? n - ROWS : top; /* The last rows overlap those before. */
        for (int64_t start = 0; start < m; start += TOKENS) {
            float sums[ROWS][TOKENS];
            multiply(weights + first * k, (const lanes *)(columns + start * k), k, sums);
            for (int64_t token = start; token < start + TOKENS && token < m; token++)
                for (int64_t row = top - first; row < ROWS; row++)
                    out[token * n + first + row] = sums[row][token - start];
        }
    }
}
