// One thread's matrix product, for whichever vector width the compiler is given.
//
// A factor is made of 32-bit words. A word is one float, or, where the CPU multiplies bf16, two bf16 that are
// neighbours in the dimension that the product sums over. PACK is that number. Sums are always floats.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX512F__
constexpr long LANES = 16, VECTORS = 4;
#else
constexpr long LANES = 8, VECTORS = 3;
#endif
constexpr long TALL = 4;  // the sums of a tile, TALL rows of VECTORS, stay in registers

using Bf16 = uint16_t;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef Bf16 Halves __attribute__((vector_size(2 * LANES)));

#define UNROLLED _Pragma("GCC unroll 16")

inline long round_up(long count, long multiple) { return (count + multiple - 1) / multiple * multiple; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// No arithmetic may touch the value, since it may be two bf16.
inline Floats all(float value) {
    uint32_t word;
    std::memcpy(&word, &value, sizeof word);
    return Floats(Words{} + word);
}

inline Integers lanes() {
    Integers numbers{};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Out of line, so that the usual case stays in registers.
template <class Vector, class T>
[[gnu::noinline]] Vector read_part(const T* from, long count) {
    Vector vector{};
    std::memcpy(&vector, from, count * sizeof(T));
    return vector;
}

template <class Vector, class T>
[[gnu::noinline]] void write_part(T* to, Vector vector, long count) {
    std::memcpy(to, &vector, count * sizeof(T));
}

// As many elements as the vector holds, or `count` and then zeros.
template <class Vector, class T>
Vector read(const T* from, long count) {
    if (count < LANES) return count ? read_part<Vector>(from, count) : Vector{};
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector, class T>
void write(T* to, Vector vector, long count) {
    if (count < LANES) return write_part(to, vector, count);
    std::memcpy(to, &vector, sizeof vector);
}

inline Floats load(const float* from, long count = LANES) { return read<Floats>(from, count); }
inline Floats load(const Bf16* from, long count) {
    return Floats(__builtin_convertvector(read<Halves>(from, count), Words) << 16);
}

inline void store(float* to, Floats values, long count = LANES) { write(to, values, count); }
inline void store(Bf16* to, Floats values, long count) {
    Words nearest_even = Words(values) + 0x7fff + (Words(values) >> 16 & 1);
    write(to, __builtin_convertvector(nearest_even >> 16, Halves), count);
}

template <class T>
struct Rows {
    T* data;
    long stride;

    T* operator()(long row, long column = 0) const { return data + row * stride + column; }
    Rows from(long row, long column = 0) const { return {(*this)(row, column), stride}; }
};
using Matrix = Rows<float>;

// How floats become words, and how words are multiplied.
template <int PACK>
struct Packing {
    // For a factor whose sum runs along its rows.
    static void along(Matrix to, long row, long column, Floats values) { store(to(row, column), values); }
    // For one whose sum runs down its columns. `row` is even.
    static void down(Matrix to, long row, long column, Floats upper, Floats lower) {
        store(to(row, column), upper), store(to(row + 1, column), lower);
    }
    static Floats add_product(Floats sums, Floats a, Floats b) { return sums + a * b; }
};

#ifdef __AVX512BF16__
template <class T>
constexpr int PACK_OF = 4 / sizeof(T);

template <>
struct Packing<2> {
    static void along(Matrix to, long row, long column, Floats values) {
        write(to(row, column / 2), _mm512_cvtneps_pbh(values), LANES);
    }
    static void down(Matrix to, long row, long column, Floats upper, Floats lower) {
        __m512i in_turn = __m512i(lanes() | (lanes() + 16) << 16), both = __m512i(_mm512_cvtne2ps_pbh(lower, upper));
        store(to(row / 2, column), Floats(_mm512_permutexvar_epi16(in_turn, both)));
    }
    static Floats add_product(Floats sums, Floats a, Floats b) {
        return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
    }
};
#else
template <class T>
constexpr int PACK_OF = 1;
#endif

// Memory that begins on a cache line, and is kept from call to call. Its values are whatever was left in it.
class Room {
    std::vector<Floats> vectors;

public:
    Matrix operator()(long rows, long stride) {
        vectors.resize(std::max<long>(vectors.size(), rows * stride / LANES + 2));
        return {reinterpret_cast<float*>(vectors.data()), stride};
    }
    Matrix zeros(long rows, long stride) {
        Matrix matrix = (*this)(rows, stride);
        std::fill_n(matrix.data, rows * stride, 0.0f);
        return matrix;
    }
};

// The first halves of two vectors, or the second ones, a lane from each in turn.
inline Floats interleave(Floats a, Floats b, bool second) {
#ifdef __AVX512F__
    return _mm512_permutex2var_ps(a, __m512i((lanes() >> 1) + (lanes() & 1) * 16 + 8 * second), b);
#else
    Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return second ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
#endif
}

inline float sum_of(Floats values) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++)
        values = interleave(values, values, false) + interleave(values, values, true);
    return values[0];
}

// In whole squares of LANES. Interleaving the upper rows with the lower ones, log2(LANES) times, turns a square.
inline void transpose(Matrix from, Matrix to, long rows, long columns) {
    for (long top = 0; top < rows; top += LANES)
        for (long column = 0; column < columns; column += LANES) {
            Floats square[LANES], next[LANES];
            UNROLLED for (long i = 0; i < LANES; i++) square[i] = load(from(top + i, column));
            UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLLED for (long i = 0; i < LANES; i++)
                    next[i] = interleave(square[i / 2], square[(i + LANES) / 2], i % 2);
                UNROLLED for (long i = 0; i < LANES; i++) square[i] = next[i];
            }
            UNROLLED for (long i = 0; i < LANES; i++) store(to(column + i, top), square[i]);
        }
}

// The left factor is read a word at a time, so it may lie either way round.
struct Left {
    const float* data;
    long down, across;

    Left(Matrix matrix) : data(matrix.data), down(matrix.stride), across(1) {}
};

inline Left transposed(Matrix matrix) {
    Left left(matrix);
    std::swap(left.down, left.across);
    return left;
}

enum Result { SET, ADD };

// TALL rows of WIDE vectors. Rounding error grows with the length of a sum, so floats are summed 192 at a time.
template <int PACK, long WIDE>
[[gnu::always_inline]] inline void tile(Left a, Matrix b, Result result, Matrix c, long words) {
    constexpr long TERMS = PACK == 1 ? 192 : INT32_MAX;
    for (; words > 0; words -= TERMS, result = ADD) {
        Floats sums[TALL][WIDE] = {};
#pragma GCC unroll 4
        for (long word = std::min(TERMS, words); word; word--, a.data += a.across, b.data += b.stride) {
            UNROLLED for (long i = 0; i < TALL; i++) {
                Floats factor = all(a.data[i * a.down]);
                UNROLLED for (long j = 0; j < WIDE; j++)
                    sums[i][j] = Packing<PACK>::add_product(sums[i][j], factor, load(b(0, j * LANES)));
            }
        }
        if (result == ADD) {
            UNROLLED for (long at = 0; at < TALL * WIDE; at++)
                sums[at / WIDE][at % WIDE] += load(c(at / WIDE, at % WIDE * LANES));
        }
        UNROLLED for (long at = 0; at < TALL * WIDE; at++)
            store(c(at / WIDE, at % WIDE * LANES), sums[at / WIDE][at % WIDE]);
    }
}

// c = a b, or c += a b. `rows` is a multiple of TALL, `columns` of LANES, and `depth` a positive one of PACK.
template <int PACK, long WIDE = VECTORS>
[[gnu::noinline]] void multiply(Left a, Matrix b, Result result, Matrix c, long rows, long depth, long columns) {
    long column = 0;
    for (; column + WIDE * LANES <= columns; column += WIDE * LANES) {
        Left left = a;
        for (long row = 0; row < rows; row += TALL, left.data += TALL * a.down)
            tile<PACK, WIDE>(left, b.from(0, column), result, c.from(row, column), depth / PACK);
    }
    if constexpr (WIDE > 1)
        if (column < columns)
            multiply<PACK, WIDE - 1>(a, b.from(0, column), result, c.from(0, column), rows, depth, columns - column);
}
