// Attention within sequences that lie end to end, with dropout, holding only a block of scores at a time.
// No sum is shared among threads, so the result does not depend on their number.
#include <cmath>
#include <cstdint>

#include "tiles.h"

// Tensors are contiguous, as (tokens, heads, size). Keys and values have `shared_heads`; their gradients have `heads`.
struct Job {
    float *query, *key, *value, *out, *log_sums, *d_out, *d_query, *d_key, *d_value;
    long* edges;  // where each sequence starts, and the last ends
    long sequences, heads, shared_heads, size, causal, seed, threads;
    double rate;
};

namespace {

constexpr long QUERIES = 48, BLOCK = 96;  // at once in the forward pass; queries and keys at once in the backward one

using Floats = __m256;
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Integers __attribute__((vector_size(32)));
constexpr Integers LANES = {0, 1, 2, 3, 4, 5, 6, 7};

Floats all(float value) { return _mm256_set1_ps(value); }
Floats only(Integers mask, Floats values) { return _mm256_and_ps(Floats(mask), values); }
Integers before(long column, long end) { return LANES + int32_t(column) < int32_t(end); }

// 2^n e^rest, with Taylor's series for the small rest. It is 0 below e^-60, where later products would be subnormal.
Floats exponential(Floats x) {
    Floats n = _mm256_round_ps(x * all(M_LOG2E), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    Floats rest = _mm256_fnmadd_ps(n, all(M_LN2 - 0.6875), _mm256_fnmadd_ps(n, all(0.6875), x));
    Floats series = all(1.0f / 5040);
#pragma GCC unroll 7
    for (float factorial : {720, 120, 24, 6, 2, 1, 1}) series = _mm256_fmadd_ps(series, rest, all(1 / factorial));
    return only(~(x < all(-60)), series * Floats((Integers(_mm256_cvtps_epi32(n)) + 127) << 23));  // a NaN stays
}

// Which of a query's keys dropout keeps. It is a hash of the place, so the backward pass need not be told.
class Kept {
    uint32_t first, second, threshold;

public:
    Kept(const Job& job, uint64_t query) : threshold(job.rate * 4294967296.0) {
        uint64_t mixed = job.seed + query * 0x9e3779b97f4a7c15;  // SplitMix64
        mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
        mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
        mixed ^= mixed >> 31;
        first = mixed, second = mixed >> 32;
    }

    Floats operator()(long column, Floats values) const {
        if (!threshold) return values;
        Words x = Words(LANES) + uint32_t(first + column);  // the multipliers are those of Wellons's lowbias32
        x = (x ^ x >> 16) * 0x7feb352d ^ second;
        x = (x ^ x >> 15) * 0x846ca68b;
        return only((x ^ x >> 16) >= threshold, values);
    }
};

// One head of one sequence.
struct Head {
    const Job& job;
    long head, start, length;
    float scale, boost;  // of the scores; of what dropout keeps

    Head(const Job& job, long task)
        : job(job), head(task % job.heads), start(job.edges[task / job.heads]),
          length(job.edges[task / job.heads + 1] - start), scale(1 / std::sqrt(job.size)), boost(1 / (1 - job.rate)) {}

    long number(long query) const { return (start + query) * job.heads + head; }
    long seen(long query) const { return job.causal ? query + 1 : length; }
    Matrix own(float* tensor) const { return {tensor + number(0) * job.size, job.heads * job.size, 1}; }
    Matrix shared(float* tensor) const {
        long place = start * job.shared_heads + head / (job.heads / job.shared_heads);
        return {tensor + place * job.size, job.shared_heads * job.size, 1};
    }
};

// Turns a query's scores into weights, which are zero up to `width`. Returns the factor that they still lack.
float weigh(const Head& head, long query, float* scores, long width) {
    long seen = head.seen(query);
    std::fill(scores + seen, scores + round_up(width, 8), -INFINITY);
    Floats tops = all(-INFINITY), sums = all(0);
    for (long column = 0; column < seen; column += 8) tops = _mm256_max_ps(tops, _mm256_load_ps(scores + column));
    float top = tops[0], sum = 0;
    for (int lane = 1; lane < 8; lane++) top = std::max(top, tops[lane]);
    Kept kept(head.job, head.number(query));
    for (long column = 0; column < width; column += 8) {
        Floats weights = exponential((_mm256_load_ps(scores + column) - top) * head.scale);
        sums += weights;
        _mm256_store_ps(scores + column, kept(column, weights));
    }
    for (int lane = 0; lane < 8; lane++) sum += sums[lane];
    head.job.log_sums[head.number(query)] = double(top) * head.scale + std::log(sum);
    return head.boost / sum;
}

// For every `parts`-th block of queries.
void forward(const Head& head, long part, long parts) {
    static thread_local Room rooms[3];
    const Job& job = head.job;
    long length = head.length, size = job.size, stride = round_up(length, WIDE) | WIDE;  // odd in cache lines
    Matrix query = head.own(job.query), out = head.own(job.out), scores{rooms[0](QUERIES * stride), stride, 1};
    Strips keys = strips_of(head.shared(job.key).transposed(), size, length, rooms[1]);
    Strips values = strips_of(head.shared(job.value), length, size, rooms[2]);
    for (long first = part * QUERIES; first < length; first += parts * QUERIES) {
        long rows = std::min(QUERIES, length - first), width = head.seen(first + rows - 1);
        float factors[QUERIES];
        multiply(query.from(first, 0), keys, scores, rows, size, round_up(width, WIDE), false);
        for (long row = 0; row < rows; row++) factors[row] = weigh(head, first + row, &scores(row, 0), width);
        multiply(scores, values, out.from(first, 0), rows, width, size, false);
        for (long row = 0; row < rows; row++) {
            float* line = &out(first + row, 0);
#pragma omp simd
            for (long i = 0; i < size; i++) line[i] *= factors[row];
        }
    }
}

// For a query and `count` keys from `first`: scores become weights, and the weights' gradients become the scores'.
void differentiate(const Head& head, long query, long first, long count, float expected, float* scores, float* slopes) {
    Kept kept(head.job, head.number(query));
    Floats log_sum = all(head.job.log_sums[head.number(query)]), scale = all(head.scale), boost = all(head.boost);
    long seen = head.seen(query);
    for (long i = 0; i < count; i += 8) {
        Floats logs = _mm256_fmsub_ps(_mm256_load_ps(scores + i), scale, log_sum);
        Floats weights = only(before(first + i, seen), exponential(logs)), factors = kept(first + i, boost);
        _mm256_store_ps(scores + i, weights * factors);
        _mm256_store_ps(slopes + i, weights * (_mm256_load_ps(slopes + i) * factors - expected) * scale);
    }
}

void backward(const Head& head) {
    static thread_local Room rooms[8];
    const Job& job = head.job;
    long length = head.length, size = job.size;
    Matrix query = head.own(job.query), key = head.shared(job.key), value = head.shared(job.value);
    Matrix out = head.own(job.out), d_out = head.own(job.d_out);
    Matrix scores{rooms[0](BLOCK * BLOCK), BLOCK, 1}, slopes{rooms[1](BLOCK * BLOCK), BLOCK, 1};
    Strips queries = strips_of(query, length, size, rooms[2]), d_outs = strips_of(d_out, length, size, rooms[3]);
    float* expected = rooms[4](length);  // the mean of a query's slopes under its weights
    for (long row = 0; row < length; row++) {
        float sum = 0, *line = &out(row, 0), *d_line = &d_out(row, 0);
#pragma omp simd reduction(+ : sum)
        for (long i = 0; i < size; i++) sum += line[i] * d_line[i];
        expected[row] = sum;
    }
    for (long left = 0; left < length; left += BLOCK) {
        long columns = std::min(BLOCK, length - left), wide = round_up(columns, WIDE), highest = job.causal ? left : 0;
        Strips keys = strips_of(key.from(left, 0), columns, size, rooms[5]);
        Strips turned_keys = strips_of(key.from(left, 0).transposed(), size, columns, rooms[6]);
        Strips turned_values = strips_of(value.from(left, 0).transposed(), size, columns, rooms[7]);
        Matrix d_key = head.own(job.d_key).from(left, 0), d_value = head.own(job.d_value).from(left, 0);
        for (long top = highest; top < length; top += BLOCK) {
            long rows = std::min(BLOCK, length - top);
            multiply(query.from(top, 0), turned_keys, scores, rows, size, wide, false);
            multiply(d_out.from(top, 0), turned_values, slopes, rows, size, wide, false);
            for (long row = 0; row < rows; row++)
                differentiate(head, top + row, left, columns, expected[top + row], &scores(row, 0), &slopes(row, 0));
            multiply(scores.transposed(), d_outs.below(top), d_value, columns, rows, size, top > highest);
            multiply(slopes.transposed(), queries.below(top), d_key, columns, rows, size, top > highest);
            multiply(slopes, keys, head.own(job.d_query).from(top, 0), rows, columns, size, left > 0);
        }
    }
}

}  // namespace

extern "C" void attend(const Job* job) {
    long heads = job->sequences * job->heads, parts = std::min(12 * (job->threads - 1) / heads + 1, 8L);
#pragma omp parallel for schedule(dynamic) num_threads(job->threads)
    for (long task = 0; task < heads * parts; task++) forward(Head(*job, task / parts), task % parts, parts);
}

extern "C" void attend_backward(const Job* job) {
#pragma omp parallel for schedule(dynamic) num_threads(job->threads)
    for (long task = 0; task < job->sequences * job->heads; task++) backward(Head(*job, task));
}
