// The two passes of scaling an RGB image. Output i is a weighted sum of `taps` inputs, from starts[i] on.
// Both passes sum bytes that lie side by side, in loops that the compiler turns into vector instructions.

#include <stdint.h>
#include <string.h>

enum { CHANNELS = 3, LANES = 64, ROWS = LANES / CHANNELS, FRACTION_BITS = 22 };

static inline void weigh(uint8_t *restrict out, const uint8_t *restrict in, int64_t stride,
                         const int32_t *restrict weights, int64_t taps, int lanes) {
    int32_t sums[LANES];
    for (int lane = 0; lane < lanes; lane++) sums[lane] = 1 << (FRACTION_BITS - 1);
    for (int64_t tap = 0; tap < taps; tap++)
        for (int lane = 0; lane < lanes; lane++) sums[lane] += in[tap * stride + lane] * weights[tap];
    for (int lane = 0; lane < lanes; lane++) {
        int32_t level = sums[lane] >> FRACTION_BITS;
        level = level < 0 ? 0 : level;
        out[lane] = level > 255 ? 255 : level;
    }
}

static inline void move_pixels(uint8_t *restrict out, int64_t out_step, const uint8_t *restrict in,
                               int64_t in_step, int64_t count) {
    for (int64_t x = 0; x < count; x++) memcpy(out + x * out_step, in + x * in_step, CHANNELS);
}

void change_height(uint8_t *out, const uint8_t *in, const int32_t *starts, const int32_t *weights,
                   int64_t taps, int64_t new_height, int64_t width) {
    int64_t stride = width * CHANNELS;
    for (int64_t y = 0; y < new_height; y++, out += stride, weights += taps) {
        const uint8_t *first = in + starts[y] * stride;
        int64_t at = 0;
        for (; at + LANES <= stride; at += LANES) weigh(out + at, first + at, stride, weights, taps, LANES);
        weigh(out + at, first + at, stride, weights, taps, stride - at);
    }
}

// A few rows at a time are transposed into `columns`, which has LANES bytes for each old and new column.
void change_width(uint8_t *out, const uint8_t *in, const int32_t *starts, const int32_t *weights,
                  uint8_t *columns, int64_t taps, int64_t height, int64_t width, int64_t new_width) {
    uint8_t *new_columns = columns + width * LANES;
    for (int64_t top = 0; top < height; top += ROWS) {
        int rows = height - top < ROWS ? height - top : ROWS;
        for (int row = 0; row < rows; row++, in += width * CHANNELS)
            move_pixels(columns + row * CHANNELS, LANES, in, CHANNELS, width);
        for (int64_t x = 0; x < new_width; x++) {
            const uint8_t *first = columns + starts[x] * LANES;
            weigh(new_columns + x * LANES, first, LANES, weights + x * taps, taps, LANES);
        }
        for (int row = 0; row < rows; row++, out += new_width * CHANNELS)
            move_pixels(out, CHANNELS, new_columns + row * CHANNELS, LANES, new_width);
    }
}
