// A matrix product in fp32. A block of the right factor is copied to stay in the L2 cache, and the left one streams by.
// Each thread has its own part of the result, so their number does not change it.
#include "tiles.h"

// c = a b, or c += a b. One stride of each factor is 1.
struct Product {
    float *a, *b, *c;
    long rows, depth, columns, a_down, a_across, b_down, b_across, c_down, add, threads;
};

namespace {

constexpr long STRIP = VECTORS * LANES, DEPTH = 256, COLUMNS = 8 * STRIP, ROWS = 96;  // of a block
constexpr long LINE = 16;                                                           // floats in a cache line

long divided(long count, long parts) { return (count + parts - 1) / parts; }

// Each row is filled up with zeros to whole vectors.
void copy(Matrix from, Matrix to, long rows, long columns) {
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < columns; i += LANES) {
            __builtin_prefetch(from(row + 8, i));
            store(to(row, i), load(from(row, i), columns - i));
        }
}

// The right factor's block, as strips that each lie row after row.
void copy_strips(const Product& p, float* b, long depth, long columns, Matrix strips) {
    for (long left = 0; left < columns; left += STRIP, strips = strips.from(DEPTH)) {
        long wide = std::min(STRIP, columns - left);
        Matrix from{b + left * p.b_across, p.b_across == 1 ? p.b_down : p.b_across};
        if (p.b_across == 1) {
            copy(from, strips, depth, wide);
        } else if (wide % LANES == 0 && depth % LANES == 0) {
            transpose(from, strips, wide, depth);
        } else {
            static thread_local Room room;
            Matrix whole = room.zeros(STRIP, DEPTH);
            copy(from, whole, wide, depth);
            transpose(whole, strips, wide, depth);
        }
    }
}

// A tile of which only a corner lies within `c`.
void corner(Left a, Matrix strip, Result result, Matrix c, long rows, long depth, long columns) {
    float sums[TALL][STRIP];
    multiply<1>(a, strip, SET, {sums[0], STRIP}, TALL, depth, round_up(columns, LANES));
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < columns; i++) *c(row, i) = result == ADD ? sums[row][i] + *c(row, i) : sums[row][i];
}

// Up to ROWS of the left factor, times the strips.
void band(const Product& p, float* a, Matrix strips, Result result, Matrix c, long rows, long depth, long columns) {
    static thread_local Room room;
    bool turned = p.a_across != 1;
    Matrix source{a, turned ? p.a_across : p.a_down}, copied = room(DEPTH, ROWS + LINE);  // an odd number of lines
    if (turned) copy(source, copied, depth, rows);
    for (long top = 0; top < rows; top += TALL) {
        long tall = std::min(TALL, rows - top);
        Left left = turned ? transposed(copied.from(0, top)) : source.from(top);
        if (!turned && tall < TALL) {
            Matrix whole = room.zeros(TALL, DEPTH);
            copy(source.from(top), whole, tall, depth);
            left = whole;
        }
        for (long strip = 0, column = 0; column < columns; strip++, column += STRIP) {
            long wide = std::min(STRIP, columns - column);
            Matrix tile = c.from(top, column);
            for (long i = 0; i < TALL * STRIP; i += LINE) __builtin_prefetch(tile(i / STRIP, i % STRIP), 1);
            for (long i = 0; !turned && strip < TALL && i < depth; i += LINE)
                __builtin_prefetch(source(top + TALL + strip, i), 0, 2);
            if (tall < TALL || wide % LANES) corner(left, strips.from(strip * DEPTH), result, tile, tall, depth, wide);
            else multiply<1>(left, strips.from(strip * DEPTH), result, tile, TALL, depth, wide);
        }
    }
}

// The part of the result from (top, left) up to (bottom, right).
void part(const Product& p, long top, long bottom, long left, long right) {
    if (top >= bottom || left >= right) return;
    static thread_local Room room;
    Matrix strips = room(COLUMNS / STRIP * DEPTH, STRIP), c{p.c, p.c_down};
    long wide = round_up(divided(right - left, divided(right - left, COLUMNS)), STRIP);  // blocks of equal size
    long deep = round_up(divided(p.depth, divided(p.depth, DEPTH)), LANES);
    for (; left < right; left += wide)
        for (long first = 0; first < p.depth; first += deep) {
            long columns = std::min(wide, right - left), depth = std::min(deep, p.depth - first);
            copy_strips(p, p.b + first * p.b_down + left * p.b_across, depth, columns, strips);
            for (long row = top; row < bottom; row += ROWS) {
                float* a = p.a + row * p.a_down + first * p.a_across;
                Result result = first || p.add ? ADD : SET;
                band(p, a, strips, result, c.from(row, left), std::min(ROWS, bottom - row), depth, columns);
            }
        }
}

}  // namespace

// Of the grids with a part for each thread, takes the one whose parts cost least: their area, and what they must fetch.
extern "C" void matmul(const Product* product) {
    const Product& p = *product;
    long across = 1, tall = 0, wide = 0, least = INT64_MAX;
    for (long count = 1; count <= p.threads; count++) {
        long rows = round_up(divided(p.rows, p.threads / count), TALL);
        long columns = round_up(divided(p.columns, count), LANES), cost = (rows + 24) * (columns + 24);
        if (cost < least) least = cost, across = count, tall = rows, wide = columns;
    }
#pragma omp parallel for num_threads(p.threads)
    for (long task = 0; task < p.threads; task++) {
        long top = task / across * tall, left = task % across * wide;
        part(p, top, std::min(top + tall, p.rows), left, std::min(left + wide, p.columns));
    }
}
