// Attention within sequences that lie end to end, with dropout, holding only a block of scores at a time.
//
// A block of scores has a row for each key and a column for each query. So each lane of a vector follows one query,
// and a softmax needs no sum across lanes. No sum is shared among threads, so their number does not change the result.
#include <cfloat>
#include <cmath>

#include "tiles.h"

// Tensors are contiguous, as (tokens, heads, size). Keys and values have `shared_heads`; their gradients have `heads`.
struct Job {
    void *query, *key, *value, *out, *d_out, *d_query, *d_key, *d_value;
    float* log_sums;  // to base 2
    long* edges;      // where each sequence starts, and the last ends
    long sequences, heads, shared_heads, size, bf16;
    long behind, ahead;  // how far a query sees
    long seed, threads;
    double rate;
};

namespace {

constexpr long QUERIES = VECTORS * LANES, KEYS = 64;  // in a block

constexpr float TAYLOR[] = {1, 0.69314718, 0.24022651, 0.055504109, 0.0096181291, 0.0013333558, 0.00015403530};

// 2^x, with as much of Taylor's series as T needs. It is 0 below 2^-86, where later products would be subnormal.
template <class T>
[[gnu::always_inline]] inline Floats power_of_2(Floats x) {
    constexpr int DEGREE = sizeof(T) == 4 ? 6 : 4;
    constexpr float ROUNDER = 0x1.8p23f + 127;  // the sum's last bits are then the exponent of 2^round(x)
    Floats shifted = x + ROUNDER, rest = x - (shifted - ROUNDER), series = all(TAYLOR[DEGREE]);
    UNROLLED for (int power = DEGREE - 1; power >= 0; power--) series = series * rest + TAYLOR[power];
    return x < -86 ? Floats{} : series * Floats(Words(shifted) << 23);  // a NaN stays
}

// Which keys dropout keeps, for a vector of queries. It is a hash of the place, so the backward pass need not be told.
// A stored run goes on with this hash when it resumes, so it must not change.
class Kept {
    Words first, second;
    uint32_t threshold;

public:
    Kept() = default;
    Kept(const Job& job, uint64_t query) : first{}, second{}, threshold(job.rate * 4294967296.0) {
        for (long lane = 0; threshold && lane < LANES; lane++, query += job.heads) {
            uint64_t mixed = job.seed + query * 0x9e3779b97f4a7c15;  // SplitMix64
            mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
            mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
            mixed ^= mixed >> 31;
            first[lane] = mixed, second[lane] = mixed >> 32;
        }
    }

    Floats operator()(long key, Floats values) const {
        if (!threshold) return values;
        Words x = first + uint32_t(key);  // the multipliers are those of Wellons's lowbias32
        x = (x ^ x >> 16) * 0x7feb352d ^ second;
        x = (x ^ x >> 15) * 0x846ca68b;
        return (x ^ x >> 16) >= threshold ? values : Floats{};
    }
};

// What a thread keeps from call to call.
struct Rooms {
    Room keys, values, keys_down, d_keys, d_values;             // for a sequence
    Room queries, d_outs, turned_queries, turned_d_outs, sums;  // for a block of queries
    Room scores, slopes, slopes_down;
};

// A vector of queries, in the backward pass.
struct Column {
    Floats log_sums, expected;  // the mean of a query's slopes under its weights
    Kept kept;
};

// One head of one sequence.
template <class T>
class Head {
    static constexpr int PACK = PACK_OF<T>;
    using Pack = Packing<PACK>;

    const Job& job;
    Rooms& rooms;
    long head, start, length, size, wide;  // `wide` is the size in whole vectors
    float scale, to_base_2, boost;         // two factors of the scores, and that of what dropout keeps

public:
    Head(const Job& job, Rooms& rooms, long task)
        : job(job), rooms(rooms), head(task % job.heads), start(job.edges[task / job.heads]),
          length(job.edges[task / job.heads + 1] - start), size(job.size), wide(round_up(size, LANES)),
          scale(1 / std::sqrt(size)), to_base_2(M_LOG2E / std::sqrt(size)), boost(1 / (1 - job.rate)) {}

    // For every `parts`-th block of queries. Weights are relative to a query's highest score so far.
    void forward(long part, long parts) const {
        if (part * QUERIES >= length) return;
        Matrix keys = along(shared(job.key), length, rooms.keys);
        Matrix values = down(shared(job.value), length, rooms.values), scores = rooms.scores(KEYS, QUERIES);
        for (long top = part * QUERIES; top < length; top += parts * QUERIES) {
            long count = std::min(QUERIES, length - top), columns = round_up(count, LANES);
            Matrix queries = turned(along(own(job.query, top), count, rooms.queries), count, rooms.turned_queries);
            Matrix out = rooms.sums.zeros(wide, QUERIES);
            Floats highest[VECTORS], sums[VECTORS] = {};
            Kept kept[VECTORS];
            for (long at = 0; at * LANES < count; at++)
                highest[at] = all(-FLT_MAX), kept[at] = Kept(job, number(top + at * LANES));
            for_keys(keys, queries, top, count, scores, [&](long first, long rows) {
                for (long at = 0, column = 0; column < count; at++, column += LANES) {
                    Floats high = larger(highest_of(scores.from(0, column), rows) * to_base_2, highest[at]);
                    Floats shrink = power_of_2<float>(highest[at] - high);
                    scale_columns(out, column, shrink);
                    sums[at] = sums[at] * shrink + weigh(scores.from(0, column), first, rows, high, kept[at]);
                    highest[at] = high;
                }
                multiply<PACK>(transposed(values.from(first / PACK)), scores, ADD, out, wide, rows, columns);
            });
            for (long at = 0; at * LANES < count; at++) scale_columns(out, at * LANES, boost / sums[at]);
            put_turned(out, own(job.out, top), count);
            for (long i = 0; i < count; i++)
                job.log_sums[number(top + i)] = highest[i / LANES][i % LANES] + std::log2(sums[i / LANES][i % LANES]);
        }
    }

    // A slope is the gradient of a weight, and then of its score. Only pairs of bf16 need a second copy of a factor.
    void backward() const {
        Matrix keys = along(shared(job.key), length, rooms.keys);
        Matrix keys_down = PACK == 1 ? keys : down(shared(job.key), length, rooms.keys_down);
        Matrix values = along(shared(job.value), length, rooms.values);
        Matrix d_keys = rooms.d_keys.zeros(length + TALL, wide), d_values = rooms.d_values.zeros(length + TALL, wide);
        Matrix scores = rooms.scores(KEYS, QUERIES), slopes = rooms.slopes(KEYS, QUERIES);
        Matrix slopes_down = PACK == 1 ? slopes : rooms.slopes_down(KEYS, QUERIES);
        for (long top = 0; top < length; top += QUERIES) {
            long count = std::min(QUERIES, length - top), columns = round_up(count, LANES);
            Matrix queries = along(own(job.query, top), count, rooms.queries);
            Matrix d_outs = along(own(job.d_out, top), count, rooms.d_outs);
            Matrix turned_queries = turned(queries, count, rooms.turned_queries);
            Matrix turned_d_outs = turned(d_outs, count, rooms.turned_d_outs);
            if (PACK > 1) queries = down(own(job.query, top), count, rooms.queries);
            if (PACK > 1) d_outs = down(own(job.d_out, top), count, rooms.d_outs);
            Matrix d_queries = rooms.sums.zeros(wide, QUERIES);
            Column known[VECTORS];
            for (long i = 0; i < count; i += LANES) known[i / LANES] = column_from(top + i);
            for_keys(keys, turned_queries, top, count, scores, [&](long first, long rows) {
                multiply<PACK>(values.from(first), turned_d_outs, SET, slopes, rows, wide, columns);
                for (long i = 0; i < count; i += LANES)
                    differentiate(scores, slopes, slopes_down, i, first, rows, known[i / LANES]);
                multiply<PACK>(scores, d_outs, ADD, d_values.from(first), rows, round_up(count, PACK), wide);
                multiply<PACK>(slopes, queries, ADD, d_keys.from(first), rows, round_up(count, PACK), wide);
                Left these_keys = transposed(keys_down.from(first / PACK));
                multiply<PACK>(these_keys, slopes_down, ADD, d_queries, wide, rows, columns);
            });
            put_turned(d_queries, own(job.d_query, top), count);
        }
        put(d_keys, own(job.d_key), length), put(d_values, own(job.d_value), length);
    }

private:
    long number(long query) const { return (start + query) * job.heads + head; }
    Rows<T> own(void* tensor, long top = 0) const {
        return {static_cast<T*>(tensor) + number(top) * size, job.heads * size};
    }
    Rows<T> shared(void* tensor) const {
        long place = start * job.shared_heads + head / (job.heads / job.shared_heads);
        return {static_cast<T*>(tensor) + place * size, job.shared_heads * size};
    }

    // A copy of `count` tokens, filled up with zeros, for a product that sums over the size.
    Matrix along(Rows<T> from, long count, Room& room) const {
        Matrix to = room(round_up(count, LANES), wide / PACK);
        for (long row = 0; row < round_up(count, LANES); row++)
            for (long i = 0; i < wide; i += LANES)
                Pack::along(to, row, i, load(from(row, i), (row < count) * (size - i)));
        return to;
    }

    // The same for a product that sums over the tokens.
    Matrix down(Rows<T> from, long count, Room& room) const {
        Matrix to = room(round_up(count, TALL) / PACK, wide);
        for (long row = 0; row < round_up(count, TALL); row += 2)
            for (long i = 0; i < wide; i += LANES) {
                Floats upper = load(from(row, i), (row < count) * (size - i));
                Pack::down(to, row, i, upper, load(from(row + 1, i), (row + 1 < count) * (size - i)));
            }
        return to;
    }

    // What `along` made of a block of queries, with a column for each.
    Matrix turned(Matrix from, long count, Room& room) const {
        Matrix to = room(wide, QUERIES);
        transpose(from, to, count, wide / PACK);
        return to;
    }

    void put(Matrix from, Rows<T> to, long count) const {
        for (long row = 0; row < count; row++)
            for (long i = 0; i < size; i += LANES) store(to(row, i), load(from(row, i)), size - i);
    }

    void put_turned(Matrix from, Rows<T> to, long count) const {
        Matrix upright = rooms.queries(QUERIES, wide);
        transpose(from, upright, wide, count);
        put(upright, to, count);
    }

    // Calls `visit(first key, keys)` with `scores` filled, for each block of the keys that these queries see.
    template <class Visit>
    void for_keys(Matrix keys, Matrix queries, long top, long count, Matrix scores, Visit visit) const {
        long end = round_up(std::min(length, top + count + job.ahead), TALL), columns = round_up(count, LANES);
        for (long first = std::max(0L, top - job.behind) / TALL * TALL; first < end; first += KEYS) {
            long rows = std::min(KEYS, end - first);
            multiply<PACK>(keys.from(first), queries, SET, scores, rows, wide, columns);
            for (long key = first; key < first + rows; key++) {
                int low = key - job.ahead - top, high = key < length ? key + job.behind - top : -1;  // who sees it
                if (low <= 0 && high >= count - 1) continue;
                for (int column = 0; column < columns; column += LANES) {
                    float* place = scores(key - first, column);
                    Integers query = lanes() + column;
                    store(place, (query >= low) & (query <= high) ? load(place) : all(-INFINITY));
                }
            }
            visit(first, rows);
        }
    }

    void scale_columns(Matrix matrix, long column, Floats factors) const {
        for (long i = 0; i < wide; i++) store(matrix(i, column), load(matrix(i, column)) * factors);
    }

    static Floats highest_of(Matrix scores, long rows) {
        Floats even = all(-INFINITY), odd = even;
        for (long row = 0; row < rows; row += 2)
            even = larger(even, load(scores(row))), odd = larger(odd, load(scores(row + 1)));
        return larger(even, odd);
    }

    // Scores become weights, in place. Returns their sum before dropout.
    Floats weigh(Matrix scores, long first, long rows, Floats highest, Kept kept) const {
        Floats sums{}, factor = all(to_base_2);
        for (long row = 0; row < rows; row += 2) {
            Floats upper = power_of_2<T>(load(scores(row)) * factor - highest);
            Floats lower = power_of_2<T>(load(scores(row + 1)) * factor - highest);
            sums += upper + lower;
            Pack::down(scores, row, 0, kept(first + row, upper), kept(first + row + 1, lower));
        }
        return sums;
    }

    // Past the sequence's end, an infinite sum makes every weight zero.
    Column column_from(long query) const {
        Column column{all(INFINITY), {}, Kept(job, number(query))};
        for (long lane = 0; lane < LANES && query < length; lane++, query++) {
            Floats products{};
            for (long i = 0; i < size; i += LANES)
                products += load(own(job.out)(query, i), size - i) * load(own(job.d_out)(query, i), size - i);
            column.log_sums[lane] = job.log_sums[number(query)], column.expected[lane] = sum_of(products);
        }
        return column;
    }

    // In place, scores become weights, and the weights' slopes become the scores'.
    void differentiate(Matrix scores, Matrix slopes, Matrix slopes_down, long column, long first, long rows,
                       Column known) const {
        Floats factor = all(to_base_2), boosts = all(boost), scales = all(scale);
        for (long row = 0; row < rows; row += 2) {
            Floats pair[2];
            UNROLLED for (long i = 0; i < 2; i++) {
                Floats weights = power_of_2<T>(load(scores(row + i, column)) * factor - known.log_sums);
                Floats factors = known.kept(first + row + i, boosts);
                pair[i] = weights * scales * (load(slopes(row + i, column)) * factors - known.expected);
                Pack::along(scores, row + i, column, weights * factors);
                Pack::along(slopes, row + i, column, pair[i]);
            }
            if (PACK > 1) Pack::down(slopes_down, row, column, pair[0], pair[1]);
        }
    }
};

template <class Work>
void in_parallel(const Job& job, long parts, Work work) {
#pragma omp parallel for schedule(dynamic) num_threads(job.threads)
    for (long task = 0; task < job.sequences * job.heads * parts; task++) {
        static thread_local Rooms rooms;
        if (job.bf16) work(Head<Bf16>(job, rooms, task / parts), task % parts);
        else work(Head<float>(job, rooms, task / parts), task % parts);
    }
}

}  // namespace

extern "C" void attend(const Job* job) {
    long parts = std::min(12 * (job->threads - 1) / std::max(1L, job->sequences * job->heads) + 1, 8L);
    in_parallel(*job, parts, [=](auto head, long part) { head.forward(part, parts); });
}

extern "C" void attend_backward(const Job* job) {
    in_parallel(*job, 1, [](auto head, long) { head.backward(); });
}
