// Vectors as wide as the instruction set that the compiler is given, and their loads and stores.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#ifdef __AVX512F__
constexpr long LANES = 16;
#else
constexpr long LANES = 8;
#endif
constexpr int LOG2_LANES = __builtin_ctz(LANES);

// A bf16 is the upper half of a float.
using Bf16 = uint16_t;

// Each has LANES elements. A cast between two of equal size keeps the bits.
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef Bf16 Bf16s __attribute__((vector_size(2 * LANES)));

// For a short loop of a constant length. Unrolled, its arrays of vectors stay in registers.
#define UNROLLED _Pragma("GCC unroll 16")

inline long ceil_div(long count, long parts) {
    return (count + parts - 1) / parts;
}

inline long round_up(long count, long multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

// The larger in each lane, or `second` where either is a NaN.
inline Floats larger(Floats first, Floats second) {
    return first > second ? first : second;
}

// The value in every lane. No arithmetic may touch it, since its bits may be two bf16.
inline Floats broadcast(float value) {
    uint32_t word;
    std::memcpy(&word, &value, sizeof word);
    return Floats(Words{} + word);
}

// 0, 1, 2 and so on.
inline Integers lane_numbers() {
    Integers numbers{};
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        numbers[lane] = lane;
    }
    return numbers;
}

// These two are kept out of line, so that a whole vector, the usual case, stays in a register.
template <class Vector, class T>
[[gnu::noinline]] Vector read_part(const T* source, long count) {
    Vector vector{};
    std::memcpy(&vector, source, count * sizeof(T));
    return vector;
}

template <class Vector, class T>
[[gnu::noinline]] void write_part(T* target, Vector vector, long count) {
    std::memcpy(target, &vector, count * sizeof(T));
}

// Reads a whole vector. If `count` is less than LANES, reads only so many, and the rest are zeros.
template <class Vector, class T>
Vector read(const T* source, long count) {
    if (count < LANES) {
        return count != 0 ? read_part<Vector>(source, count) : Vector{};
    }
    Vector vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
}

// Writes a whole vector. If `count` is less than LANES, writes only so many.
template <class Vector, class T>
void write(T* target, Vector vector, long count) {
    if (count < LANES) {
        write_part(target, vector, count);
        return;
    }
    std::memcpy(target, &vector, sizeof vector);
}

// `load` and `store` do the same between floats in a register and floats or bf16 in memory.
inline Floats load(const float* source, long count = LANES) {
    return read<Floats>(source, count);
}

inline Floats load(const Bf16* source, long count) {
    Words widened = __builtin_convertvector(read<Bf16s>(source, count), Words);
    return Floats(widened << 16);
}

inline void store(float* target, Floats values, long count = LANES) {
    write(target, values, count);
}

inline void store(Bf16* target, Floats values, long count) {
    // Adding just under half of the last kept bit rounds to the nearest. Adding that bit too
    // breaks a tie towards the even one.
    Words bits = Words(values);
    Words rounded = bits + 0x7fff + ((bits >> 16) & 1);
    // A NaN is not rounded, since the carry could make it a zero. Its quiet bit keeps it a NaN.
    constexpr uint32_t QUIET_BIT = 1 << 22;
    Words kept = values == values ? rounded : bits | QUIET_BIT;
    write(target, __builtin_convertvector(kept >> 16, Bf16s), count);
}

enum Half { LOWER_HALF = 0, UPPER_HALF = 1 };

// One half of both vectors, a lane from each in turn. Of (a0 a1 a2 a3) and (b0 b1 b2 b3), the lower
// half gives (a0 b0 a1 b1) and the upper half (a2 b2 a3 b3).
inline Floats interleave(Floats first, Floats second, Half half) {
#ifdef __AVX512F__
    // The lanes of `second` are numbered from LANES on.
    Integers lane_in_half = lane_numbers() >> 1;
    Integers start_of_vector = (lane_numbers() & 1) * int(LANES);
    Integers sources = lane_in_half + start_of_vector + int(LANES / 2) * int(half);
    return _mm512_permutex2var_ps(first, __m512i(sources), second);
#else
    // Unpacking works within each 128 bits, so the quarters must then be put in order.
    Floats low = _mm256_unpacklo_ps(first, second);
    Floats high = _mm256_unpackhi_ps(first, second);
    if (half == UPPER_HALF) {
        return _mm256_permute2f128_ps(low, high, 0x31);
    }
    return _mm256_permute2f128_ps(low, high, 0x20);
#endif
}

// Adds the upper half of the lanes to the lower half, until one lane holds them all.
inline float sum_of_lanes(Floats values) {
    UNROLLED for (int round = 0; round < LOG2_LANES; round++) {
        values = interleave(values, values, LOWER_HALF) + interleave(values, values, UPPER_HALF);
    }
    return values[0];
}
