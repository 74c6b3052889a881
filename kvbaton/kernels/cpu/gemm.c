/* out[token][output] = x[token] . weights[output], for a few tokens. Tokens lie across the vector lanes, so the
 * weights are read once, in order, as they are stored. */

#include <stdint.h>
#include <string.h>

/* Twelve sums, two vectors of inputs and a weight fill AVX2's sixteen registers. */
enum { ROWS = 6, LANES = 8, TOKENS = 2 * LANES };
typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));

static inline void multiply(const float *rows, const lanes *inputs, int64_t width, float out[ROWS][TOKENS]) {
    lanes sums[ROWS][2] = {0};
    for (int64_t input = 0; input < width; input++) {
        __builtin_prefetch(rows + ROWS * (width + input));
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
            sums[row][0] += rows[row * width + input] * inputs[2 * input];
            sums[row][1] += rows[row * width + input] * inputs[2 * input + 1];
        }
    }
    memcpy(out, sums, sizeof sums);
}

/* A lone token would leave all lanes but one empty, so its inputs lie across them instead. */
static void project_one(const float *x, const float *weights, float *out, int64_t height, int64_t width,
                        int threads) {
#pragma omp parallel for num_threads(threads) schedule(guided, 64)
    for (int64_t row = 0; row < height; row++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(4 * LANES)
        for (int64_t input = 0; input < width; input++)
            sum += weights[row * width + input] * x[input];
        out[row] = sum;
    }
}

/* `height` is at least ROWS. `columns` is scratch, as large as `x` with its tokens padded to TOKENS. */
void project(const float *x, const float *weights, float *out, float *columns, int64_t count, int64_t height,
             int64_t width, int threads) {
    if (count == 1) {
        project_one(x, weights, out, height, width, threads);
        return;
    }
    for (int64_t token = 0; token < (count + TOKENS - 1) / TOKENS * TOKENS; token++)
        for (int64_t input = 0; input < width; input++)
            columns[(token / TOKENS * width + input) * TOKENS + token % TOKENS] =
                token < count ? x[token * width + input] : 0;

#pragma omp parallel for num_threads(threads) schedule(guided, 8)
    for (int64_t top = 0; top < height; top += ROWS) {
        int64_t first = top + ROWS > height ? height - ROWS : top; /* The last rows overlap those before. */
        for (int64_t start = 0; start < count; start += TOKENS) {
            float sums[ROWS][TOKENS];
            multiply(weights + first * width, (const lanes *)(columns + start * width), width, sums);
            for (int64_t token = start; token < start + TOKENS && token < count; token++)
                for (int64_t row = top - first; row < ROWS; row++)
                    out[token * height + first + row] = sums[row][token - start];
        }
    }
}
