// One thread's matrix product in fp32, in tiles of 6 by 16: twelve of AVX2's sixteen registers hold a tile's sums.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <vector>

constexpr long TALL = 6, WIDE = 16;

inline long round_up(long count, long multiple) { return (count + multiple - 1) / multiple * multiple; }

struct Matrix {
    float* data;
    long down, across;  // strides

    float& operator()(long row, long column) const { return data[row * down + column * across]; }
    Matrix from(long row, long column) const { return {&(*this)(row, column), down, across}; }
    Matrix transposed() const { return {data, across, down}; }
};

// A right-hand factor as strips of WIDE columns, each of them row after row.
struct Strips {
    float* data;
    long stride;

    Strips below(long row) const { return {data + row * WIDE, stride}; }
};

// Memory that begins on a cache line, and is kept from call to call.
class Room {
    std::vector<float> floats;

public:
    float* operator()(long count) {
        if (long(floats.size()) < count + 16) floats.resize(count + 16);
        return reinterpret_cast<float*>(round_up(reinterpret_cast<long>(floats.data()), 64));
    }
};

// Eight runs of four floats, `stride` apart, become four rows of a strip.
inline void turn(const float* from, long stride, float* to) {
    __m256 runs[4];
    for (int i = 0; i < 4; i++) runs[i] = _mm256_loadu2_m128(from + (i + 4) * stride, from + i * stride);
    __m256 low01 = _mm256_unpacklo_ps(runs[0], runs[1]), high01 = _mm256_unpackhi_ps(runs[0], runs[1]);
    __m256 low23 = _mm256_unpacklo_ps(runs[2], runs[3]), high23 = _mm256_unpackhi_ps(runs[2], runs[3]);
    _mm256_store_ps(to, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_store_ps(to + WIDE, _mm256_shuffle_ps(low01, low23, 0xee));
    _mm256_store_ps(to + 2 * WIDE, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_store_ps(to + 3 * WIDE, _mm256_shuffle_ps(high01, high23, 0xee));
}

// The last strip is filled up with zeros. Either way round, `b` is read in the order in which it lies.
inline Strips strips_of(Matrix b, long depth, long columns, Room& room) {
    Strips strips{room(round_up(columns, WIDE) * (depth + 1)), (depth + 1) * WIDE};
    auto place = [&](long row, long column) { return strips.data + column / WIDE * strips.stride + row * WIDE; };
    long whole = columns / WIDE * WIDE, done = 0;
    if (b.across == 1) {
        for (; done < depth; done++)
            for (long column = 0; column < whole; column += WIDE) {
                _mm256_store_ps(place(done, column), _mm256_loadu_ps(&b(done, column)));
                _mm256_store_ps(place(done, column) + 8, _mm256_loadu_ps(&b(done, column) + 8));
            }
    } else if (b.down == 1) {
        done = depth / 4 * 4;
        for (long column = 0; column < whole; column += 8)
            for (long row = 0; row < done; row += 4)
                turn(&b(row, column), b.across, place(row, column) + column % WIDE);
    }
    for (long row = 0; row < depth; row++)
        for (long column = row < done ? whole : 0; column < round_up(columns, WIDE); column++)
            place(row, column)[column % WIDE] = column < columns ? b(row, column) : 0;
    return strips;
}

// Past the last row of `a`, that row is computed again.
[[gnu::always_inline]] inline void tile(Matrix a, const float* strip, Matrix c, long rows, long depth, bool add) {
    const float* lines[TALL];
    __m256 sums[TALL][2];
#pragma GCC unroll 6
    for (long i = 0; i < TALL; i++) {
        lines[i] = &a(std::min(i, rows - 1), 0);
        sums[i][0] = sums[i][1] = _mm256_setzero_ps();
    }
    long at = 0;
#pragma GCC unroll 2
    for (const float* end = strip + depth * WIDE; strip < end; strip += WIDE, at += a.across) {
        __m256 left = _mm256_load_ps(strip), right = _mm256_load_ps(strip + 8);
#pragma GCC unroll 6
        for (long i = 0; i < TALL; i++) {
            __m256 factor = _mm256_set1_ps(lines[i][at]);
            sums[i][0] = _mm256_fmadd_ps(factor, left, sums[i][0]);
            sums[i][1] = _mm256_fmadd_ps(factor, right, sums[i][1]);
        }
    }
#pragma GCC unroll 12
    for (long i = 0; i < 2 * TALL; i++) {
        float* place = &c(i / 2, 0) + i % 2 * 8;
        _mm256_storeu_ps(place, add ? sums[i / 2][i % 2] + _mm256_loadu_ps(place) : sums[i / 2][i % 2]);
    }
}

// A tile of which only a corner lies within `c`.
inline void corner(Matrix a, const float* strip, Matrix c, long rows, long depth, long columns, bool add) {
    float whole[TALL][WIDE];
    tile(a, strip, {whole[0], WIDE, 1}, rows, depth, false);
    for (long i = 0; i < rows; i++) {
        float* line = &c(i, 0);
#pragma omp simd
        for (long j = 0; j < columns; j++) line[j] = add ? line[j] + whole[i][j] : whole[i][j];
    }
}

// c = a b, or c += a b. The rows of `c` must be contiguous.
inline void multiply(Matrix a, Strips b, Matrix c, long rows, long depth, long columns, bool add) {
    for (long column = 0; column < columns; column += WIDE) {
        const float* strip = b.data + column / WIDE * b.stride;
        long row = 0, wide = std::min(WIDE, columns - column);
        for (; wide == WIDE && row + TALL <= rows; row += TALL)
            tile(a.from(row, 0), strip, c.from(row, column), TALL, depth, add);
        for (; row < rows; row += TALL)
            corner(a.from(row, 0), strip, c.from(row, column), std::min(TALL, rows - row), depth, wide, add);
    }
}
