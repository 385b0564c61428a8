// A matrix product of fp32 or bf16 factors. A block of the right factor is copied to stay in the L2 cache, and the left one
// streams by. Each thread has its own part of the result, so their number does not change it.
#include "tiles.h"

// c = a b, or c += a b. One stride of each factor is 1. A bf16 result is rounded once, and cannot be added to.
struct Product {
    void *a, *b, *c;
    long rows, depth, columns, a_down, a_across, b_down, b_across, c_down, add, threads, bf16, c_bf16;
};

namespace {

constexpr long STRIP = VECTORS * LANES, ROWS = 96;
constexpr long DEPTH = 768, BLOCK = 100 << 10;  // the most words that a block has in depth, and in all
constexpr long LINE = 16;                         // floats in a cache line

long divided(long count, long parts) { return (count + parts - 1) / parts; }

template <class T>
long strip_rows(long depth) { return round_up(divided(depth, PACK_OF<T>), LANES); }

// These two make words of a factor. Each row is filled up with zeros to whole vectors.
template <class T>
void copy_along(Rows<T> from, Matrix to, long rows, long depth) {
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < depth; i += LANES) {
            __builtin_prefetch(from(row + 8, i));
            Packing<PACK_OF<T>>::along(to, row, i, load(from(row, i), depth - i));
        }
}

template <class T>
void copy_down(Rows<T> from, Matrix to, long depth, long columns) {
    for (long row = 0; row < depth; row += 2)
        for (long i = 0; i < columns; i += LANES) {
            __builtin_prefetch(from(row + 8, i)), __builtin_prefetch(from(row + 9, i));
            Floats upper = load(from(row, i), columns - i);
            Floats lower = row + 1 < depth ? load(from(row + 1, i), columns - i) : Floats{};
            if constexpr (PACK_OF<T> == 2) store(to(row / 2, i), Floats(Words(upper) >> 16 | Words(lower)));  // exact
            else Packing<1>::down(to, row, i, upper, lower);
        }
}

// The words of a factor whose sum runs along its rows, if it needs no copy: its rows have whole groups of `words`.
template <class T>
Matrix in_place(Rows<T> factor, long depth, long words) {
    constexpr long PACK = PACK_OF<T>;
    bool suits = sizeof(T) * PACK == 4 && factor.stride % PACK == 0 && depth % (words * PACK) == 0;
    return {suits ? reinterpret_cast<float*>(factor.data) : nullptr, factor.stride / PACK};
}

// The right factor's block, as strips that each lie row after row.
template <class T>
void copy_strips(const Product& p, T* b, long depth, long columns, Matrix strips) {
    static thread_local Room room;
    for (long left = 0; left < columns; left += STRIP, strips = strips.from(strip_rows<T>(depth))) {
        long wide = std::min(STRIP, columns - left);
        Rows<T> from{b + left * p.b_across, p.b_across == 1 ? p.b_down : p.b_across};
        if (p.b_across == 1) {
            copy_down(from, strips, depth, wide);
            continue;
        }
        Matrix words = in_place(from, depth, LANES);
        if (!words.data || wide % LANES) copy_along(from, words = room.zeros(STRIP, DEPTH), wide, depth);
        transpose(words, strips, wide, divided(depth, PACK_OF<T>));
    }
}

// A tile of which only a corner lies within `c`.
template <int PACK>
void corner(Left a, Matrix strip, Result result, Matrix c, long rows, long depth, long columns) {
    float sums[TALL][STRIP] = {};
    for (long row = 0; result == ADD && row < rows; row++) std::copy_n(c(row), columns, sums[row]);
    multiply<PACK>(a, strip, result, {sums[0], STRIP}, TALL, depth, round_up(columns, LANES));
    for (long row = 0; row < rows; row++) std::copy_n(sums[row], columns, c(row));
}

// Up to ROWS of the left factor, times the strips.
template <class T>
void band(const Product& p, T* a, Matrix strips, Result result, Matrix c, long rows, long depth, long columns) {
    static thread_local Room room;
    constexpr int PACK = PACK_OF<T>;
    bool turned = p.a_across != 1;
    Rows<T> source{a, turned ? p.a_across : p.a_down};
    Matrix copied = room(DEPTH, ROWS + LINE), words = in_place(source, depth, 1);  // an odd number of lines
    if (turned) copy_down(source, copied, depth, rows);
    for (long top = 0, even = round_up(depth, PACK); top < rows; top += TALL) {
        long tall = std::min(TALL, rows - top);
        Left left = turned ? transposed(copied.from(0, top)) : words.from(top);
        if (!turned && (!words.data || tall < TALL)) {
            Matrix whole = room.zeros(TALL, DEPTH);
            copy_along(source.from(top), whole, tall, depth);
            left = whole;
        }
        for (long strip = 0, column = 0; column < columns; strip++, column += STRIP) {
            long wide = std::min(STRIP, columns - column);
            Matrix tile = c.from(top, column), right = strips.from(strip * strip_rows<T>(depth));
            for (long i = 0; i < TALL * STRIP; i += LINE) __builtin_prefetch(tile(i / STRIP, i % STRIP), 1);
            for (long i = 0; !turned && strip < TALL && i < depth; i += LINE * PACK)
                __builtin_prefetch(source(top + TALL + strip, i), 0, 2);
            if (tall < TALL || wide % LANES) corner<PACK>(left, right, result, tile, tall, even, wide);
            else multiply<PACK>(left, right, result, tile, TALL, even, wide);
        }
    }
}

void round(Matrix sums, Rows<Bf16> to, long rows, long columns) {
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < columns; i += LANES) store(to(row, i), load(sums(row, i)), columns - i);
}

// The part of the result from (top, left) up to (bottom, right).
template <class T>
void part(const Product& p, long top, long bottom, long left, long right) {
    if (top >= bottom || left >= right) return;
    static thread_local Room room, unrounded;
    // Blocks are of equal size, and as deep as they may be, since each in depth is a further pass over the result.
    long deep = round_up(divided(p.depth, divided(p.depth, DEPTH * PACK_OF<T>)), LANES * PACK_OF<T>);
    long widest = std::min(BLOCK / strip_rows<T>(deep) / STRIP, 12L) * STRIP;
    long wide = round_up(divided(right - left, divided(right - left, widest)), STRIP);
    Matrix strips = room(BLOCK / STRIP, STRIP), c{static_cast<float*>(p.c), p.c_down};
    Rows<Bf16> rounded{static_cast<Bf16*>(p.c), p.c_down};
    bool keeps = deep < p.depth;  // whether a band's sums must wait for a further block
    Matrix waiting = p.c_bf16 ? unrounded(keeps ? bottom - top : ROWS, wide + LINE) : c;
    for (; left < right; left += wide)
        for (long first = 0; first < p.depth; first += deep) {
            long columns = std::min(wide, right - left), depth = std::min(deep, p.depth - first);
            copy_strips(p, static_cast<T*>(p.b) + first * p.b_down + left * p.b_across, depth, columns, strips);
            for (long row = top; row < bottom; row += ROWS) {
                T* a = static_cast<T*>(p.a) + row * p.a_down + first * p.a_across;
                long rows = std::min(ROWS, bottom - row);
                Matrix sums = p.c_bf16 ? waiting.from(keeps ? row - top : 0) : c.from(row, left);
                band(p, a, strips, first || p.add ? ADD : SET, sums, rows, depth, columns);
                if (p.c_bf16 && first + deep >= p.depth) round(sums, rounded.from(row, left), rows, columns);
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
        (p.bf16 ? part<Bf16> : part<float>)(p, top, std::min(top + tall, p.rows), left, std::min(left + wide, p.columns));
    }
}
