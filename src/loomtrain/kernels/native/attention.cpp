// Attention within sequences that lie end to end, with dropout.
//
// Only one block of scores is held at a time, as in FlashAttention. It is (BLOCK_KEYS,
// BLOCK_QUERIES): a row for each key, and a column for each query. So each lane of a vector follows
// one query, and a softmax needs no sum across lanes. For the same reason a block's queries and
// results are held transposed, as (head size, BLOCK_QUERIES).
//
// A thread takes one head of one sequence at a time. No sum is shared among threads, so their
// number does not change the result.
#include <cfloat>
#include <cmath>

#include "tiles.h"

// What the backward pass needs to make a query's weights again. As one logarithm, the sum would be
// lost in the rounding of a large score.
struct Softmax {
    float highest;     // of its scores, before they are scaled
    float top_weight;  // that of the highest score: 1 over the sum of the weights relative to it
};

// Tensors are contiguous, as (tokens, heads, head_size). Keys and values have `kv_heads` heads, but
// their gradients have `heads`. The forward pass uses no gradient.
struct Job {
    void* query;
    void* key;
    void* value;
    void* out;
    void* d_out;
    void* d_query;
    void* d_key;
    void* d_value;
    Softmax* softmaxes;  // (tokens, heads)
    long* edges;         // where each sequence starts, and where the last one ends
    long sequences;
    long heads;
    long kv_heads;
    long head_size;
    long is_bf16;
    long behind;  // how many positions before itself a query sees
    long ahead;   // and how many after
    long seed;
    long threads;
    double dropout_rate;
};

namespace {

constexpr long BLOCK_QUERIES = TILE_COLUMNS;
constexpr long BLOCK_KEYS = 64;

// The forward pass divides each head's queries until there are about so many tasks for a thread.
constexpr long TASKS_PER_THREAD = 12;
constexpr long MOST_PARTS = 8;

// The coefficients of 2^x around 0, which are ln(2)^n / n!.
constexpr float TAYLOR[] = {1,            0.69314718,   0.24022651,   0.055504109,
                            0.0096181291, 0.0013333558, 0.00015403530};

// 2^x, with as much of Taylor's series as a result of type T needs.
template <class T>
[[gnu::always_inline]] inline Floats power_of_2(Floats x) {
    constexpr int DEGREE = sizeof(T) == sizeof(float) ? 6 : 4;
    constexpr int MANTISSA_BITS = 23;
    // Adding this rounds x to a whole number, and leaves in the sum's last bits the exponent that a
    // float has for 2 to the power of that number.
    constexpr float ROUNDER = 0x1.8p23f + 127;
    // Below this the result is 0, since later products would be subnormal, which is slow.
    constexpr int LOWEST_EXPONENT = -86;

    Floats shifted = x + ROUNDER;
    Floats fraction = x - (shifted - ROUNDER);
    Floats series = broadcast(TAYLOR[DEGREE]);
    UNROLLED for (int power = DEGREE - 1; power >= 0; power--) {
        series = series * fraction + TAYLOR[power];
    }
    // The comparison is this way round so that a NaN stays one.
    return x < LOWEST_EXPONENT ? Floats{} : series * Floats(Words(shifted) << MANTISSA_BITS);
}

// Which keys dropout keeps, for a vector of queries.
//
// That is a hash of the seed, the query and the key, so the backward pass needs no stored mask. A
// stored run goes on with this hash when it resumes, so it must not change.
class Dropout {
    Words low_bits;  // of each query's hash
    Words high_bits;
    uint32_t threshold;  // a key is kept if its hash is at least this

public:
    Dropout() = default;

    // `query_index` is the place of the first lane's query in (tokens, heads).
    Dropout(const Job& job, uint64_t query_index)
        : low_bits{}, high_bits{}, threshold(job.dropout_rate * 0x1p32) {
        for (long lane = 0; threshold != 0 && lane < LANES; lane++) {
            // SplitMix64.
            uint64_t hash = job.seed + query_index * 0x9e3779b97f4a7c15;
            hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
            hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
            hash ^= hash >> 31;
            low_bits[lane] = hash;
            high_bits[lane] = hash >> 32;
            query_index += job.heads;
        }
    }

    // Zeroes the lanes of the queries that drop this key.
    Floats apply(long key, Floats values) const {
        if (threshold == 0) {
            return values;
        }
        // The shifts and multipliers are those of Wellons's lowbias32.
        Words hash = low_bits + uint32_t(key);
        hash = ((hash ^ (hash >> 16)) * 0x7feb352d) ^ high_bits;
        hash = (hash ^ (hash >> 15)) * 0x846ca68b;
        return (hash ^ (hash >> 16)) >= threshold ? values : Floats{};
    }
};

// The memory that a thread keeps from call to call.
struct Workspace {
    // For a whole sequence.
    Scratch keys, values, keys_down, d_keys, d_values;
    // For a block of queries.
    Scratch queries, d_outs, transposed_queries, transposed_d_outs, results;
    // For a block of scores.
    Scratch scores, d_scores, d_scores_down;
};

// What the backward pass knows of a vector of queries.
struct QueryVector {
    Floats highest;  // see `Softmax`
    Floats top_weights;
    Floats mean_d_weights;  // the mean gradient of a query's weights, weighted by them
    Dropout dropout;
};

// One head of one sequence, in tensors of type T. Positions count from the sequence's start.
template <class T>
class Head {
    static constexpr int PACK = PACK_OF<T>;
    using Pack = Packing<PACK>;

    const Job& job;
    Workspace& workspace;
    long head;
    long first_token;
    long length;
    long size;         // of the head
    long padded_size;  // the same in whole vectors
    float scale;       // of the scores
    float scale_to_base_2;
    float dropout_scale;  // of the weights that dropout keeps

public:
    // `index` is the place in (sequences, heads).
    Head(const Job& job, Workspace& workspace, long index)
        : job(job),
          workspace(workspace),
          head(index % job.heads),
          first_token(job.edges[index / job.heads]),
          length(job.edges[index / job.heads + 1] - first_token),
          size(job.head_size),
          padded_size(round_up(size, LANES)),
          scale(1 / std::sqrt(size)),
          scale_to_base_2(M_LOG2E / std::sqrt(size)),
          dropout_scale(1 / (1 - job.dropout_rate)) {}

    // Computes `out` and `softmaxes` for every `parts`-th block of queries, from block `part` on.
    //
    // The softmax is online: a query's weights are relative to its highest score so far, and what
    // has been summed shrinks whenever a later block of keys has a higher one. Scores are scaled
    // only after the highest is subtracted, or the rounding of large ones would distort weights.
    void forward(long part, long parts) const {
        if (part * BLOCK_QUERIES >= length) {
            return;
        }
        Matrix keys = copy_along(kv_rows(job.key), length, workspace.keys);
        Matrix values = copy_down(kv_rows(job.value), length, workspace.values);
        Matrix scores = workspace.scores.matrix(BLOCK_KEYS, BLOCK_QUERIES);

        for (long start = part * BLOCK_QUERIES; start < length; start += parts * BLOCK_QUERIES) {
            long count = std::min(BLOCK_QUERIES, length - start);
            long columns = round_up(count, LANES);
            Matrix query_rows = copy_along(head_rows(job.query, start), count, workspace.queries);
            Matrix queries = transpose_block(query_rows, count, workspace.transposed_queries);
            Matrix out = workspace.results.zeros(padded_size, BLOCK_QUERIES);

            // For each vector of queries:
            Floats highest[TILE_VECTORS];
            Floats sums[TILE_VECTORS] = {};
            Dropout dropout[TILE_VECTORS];
            for (long vector = 0; vector * LANES < count; vector++) {
                highest[vector] = broadcast(-FLT_MAX);
                dropout[vector] = Dropout(job, query_index(start + vector * LANES));
            }

            for_each_key_block(keys, queries, start, count, scores, [&](long first_key, long rows) {
                for (long vector = 0, column = 0; column < count; vector++, column += LANES) {
                    Floats block_highest = highest_score(scores.from(0, column), rows);
                    Floats new_highest = larger(block_highest, highest[vector]);
                    Floats shrink =
                        power_of_2<float>((highest[vector] - new_highest) * scale_to_base_2);
                    scale_columns(out, column, shrink);
                    sums[vector] = sums[vector] * shrink +
                                   scores_to_weights(scores.from(0, column), first_key, rows,
                                                     new_highest, dropout[vector]);
                    highest[vector] = new_highest;
                }
                // out (size, queries) += values^T (size, keys) x weights (keys, queries)
                LeftFactor block_values = transposed(values.from(first_key / PACK));
                multiply<PACK>(block_values, scores, ADD, out, padded_size, rows, columns);
            });

            for (long vector = 0; vector * LANES < count; vector++) {
                scale_columns(out, vector * LANES, dropout_scale / sums[vector]);
            }
            write_transposed(out, head_rows(job.out, start), count);
            for (long query = 0; query < count; query++) {
                long vector = query / LANES;
                long lane = query % LANES;
                job.softmaxes[query_index(start + query)] = {highest[vector][lane],
                                                             1 / sums[vector][lane]};
            }
        }
    }

    // Computes the three gradients. Each block of weights is made again, from `softmaxes`.
    //
    // Keys, queries, `d_out` and the scores' gradients each enter two products, which sum over
    // different dimensions. With floats one copy serves both, but pairs of bf16 need one for each.
    void backward() const {
        Matrix keys = copy_along(kv_rows(job.key), length, workspace.keys);
        Matrix keys_down =
            PACK == 1 ? keys : copy_down(kv_rows(job.key), length, workspace.keys_down);
        Matrix values = copy_along(kv_rows(job.value), length, workspace.values);
        Matrix d_keys = workspace.d_keys.zeros(length + TILE_ROWS, padded_size);
        Matrix d_values = workspace.d_values.zeros(length + TILE_ROWS, padded_size);
        Matrix scores = workspace.scores.matrix(BLOCK_KEYS, BLOCK_QUERIES);
        Matrix d_scores = workspace.d_scores.matrix(BLOCK_KEYS, BLOCK_QUERIES);
        Matrix d_scores_down =
            PACK == 1 ? d_scores : workspace.d_scores_down.matrix(BLOCK_KEYS, BLOCK_QUERIES);

        for (long start = 0; start < length; start += BLOCK_QUERIES) {
            long count = std::min(BLOCK_QUERIES, length - start);
            long columns = round_up(count, LANES);
            Matrix query_rows = copy_along(head_rows(job.query, start), count, workspace.queries);
            Matrix d_out_rows = copy_along(head_rows(job.d_out, start), count, workspace.d_outs);
            Matrix queries = transpose_block(query_rows, count, workspace.transposed_queries);
            Matrix d_outs = transpose_block(d_out_rows, count, workspace.transposed_d_outs);
            if (PACK > 1) {
                query_rows = copy_down(head_rows(job.query, start), count, workspace.queries);
                d_out_rows = copy_down(head_rows(job.d_out, start), count, workspace.d_outs);
            }
            Matrix d_queries = workspace.results.zeros(padded_size, BLOCK_QUERIES);
            QueryVector query_vectors[TILE_VECTORS];
            for (long column = 0; column < count; column += LANES) {
                query_vectors[column / LANES] = query_vector_at(start + column);
            }

            for_each_key_block(keys, queries, start, count, scores, [&](long first_key, long rows) {
                // The weights' gradients (keys, queries) = values (keys, size) x d_out^T
                multiply<PACK>(values.from(first_key), d_outs, SET, d_scores, rows, padded_size,
                               columns);
                for (long column = 0; column < count; column += LANES) {
                    softmax_backward(scores, d_scores, d_scores_down, column, first_key, rows,
                                     query_vectors[column / LANES]);
                }
                // d_values (keys, size) += weights (keys, queries) x d_out (queries, size)
                multiply<PACK>(scores, d_out_rows, ADD, d_values.from(first_key), rows,
                               round_up(count, PACK), padded_size);
                // d_keys (keys, size) += d_scores (keys, queries) x queries (queries, size)
                multiply<PACK>(d_scores, query_rows, ADD, d_keys.from(first_key), rows,
                               round_up(count, PACK), padded_size);
                // d_queries (size, queries) += keys^T (size, keys) x d_scores (keys, queries)
                LeftFactor block_keys = transposed(keys_down.from(first_key / PACK));
                multiply<PACK>(block_keys, d_scores_down, ADD, d_queries, padded_size, rows,
                               columns);
            });
            write_transposed(d_queries, head_rows(job.d_query, start), count, scale);
        }
        write_rows(d_keys, head_rows(job.d_key), length, scale);
        write_rows(d_values, head_rows(job.d_value), length);
    }

private:
    // The place in (tokens, heads) of the query at a position.
    long query_index(long position) const { return (first_token + position) * job.heads + head; }

    // This head's (tokens, size) of a tensor that has all heads, from a position on.
    Rows<T> head_rows(void* tensor, long position = 0) const {
        return {static_cast<T*>(tensor) + query_index(position) * size, job.heads * size};
    }

    // The (tokens, size) of the keys or values that this head shares with its neighbours.
    Rows<T> kv_rows(void* tensor) const {
        long kv_head = head / (job.heads / job.kv_heads);
        long index = first_token * job.kv_heads + kv_head;
        return {static_cast<T*>(tensor) + index * size, job.kv_heads * size};
    }

    // How many elements follow a place in (count, size). A load fills up the rest with zeros.
    long elements_from(long row, long column, long count) const {
        long row_exists = row < count;  // as a factor, since a branch is slower
        return row_exists * (size - column);
    }

    // Makes words of `count` tokens, for a product that sums over the head's size.
    Matrix copy_along(Rows<T> source, long count, Scratch& scratch) const {
        Matrix target = scratch.matrix(round_up(count, LANES), padded_size / PACK);
        for (long row = 0; row < round_up(count, LANES); row++) {
            for (long column = 0; column < padded_size; column += LANES) {
                Floats values = load(source.at(row, column), elements_from(row, column, count));
                Pack::store_along(target, row, column, values);
            }
        }
        return target;
    }

    // Makes words of `count` tokens, for a product that sums over the tokens.
    Matrix copy_down(Rows<T> source, long count, Scratch& scratch) const {
        Matrix target = scratch.matrix(round_up(count, TILE_ROWS) / PACK, padded_size);
        for (long row = 0; row < round_up(count, TILE_ROWS); row += 2) {
            for (long column = 0; column < padded_size; column += LANES) {
                Floats upper = load(source.at(row, column), elements_from(row, column, count));
                Floats lower =
                    load(source.at(row + 1, column), elements_from(row + 1, column, count));
                Pack::store_down(target, row, column, upper, lower);
            }
        }
        return target;
    }

    // Turns what `copy_along` made of a block of queries into a matrix with a column for each.
    Matrix transpose_block(Matrix source, long count, Scratch& scratch) const {
        Matrix target = scratch.matrix(padded_size, BLOCK_QUERIES);
        transpose(source, target, count, padded_size / PACK);
        return target;
    }

    // Writes (count, size) floats to a tensor, multiplied by a factor.
    void write_rows(Matrix source, Rows<T> target, long count, float factor = 1) const {
        for (long row = 0; row < count; row++) {
            for (long column = 0; column < size; column += LANES) {
                store(target.at(row, column), load(source.at(row, column)) * factor, size - column);
            }
        }
    }

    // Writes (size, count) floats to a tensor. It overwrites the copy of the block's queries.
    void write_transposed(Matrix source, Rows<T> target, long count, float factor = 1) const {
        Matrix rows = workspace.queries.matrix(BLOCK_QUERIES, padded_size);
        transpose(source, rows, padded_size, count);
        write_rows(rows, target, count, factor);
    }

    // For each block of the keys that `count` queries from position `start` see: fills `scores`,
    // with -inf where a query does not see a key, and calls `visit(first_key, rows)`.
    template <class Visit>
    void for_each_key_block(Matrix keys, Matrix queries, long start, long count, Matrix scores,
                            Visit visit) const {
        long end_key = round_up(std::min(length, start + count + job.ahead), TILE_ROWS);
        long columns = round_up(count, LANES);
        long earliest_key = std::max(0L, start - job.behind) / TILE_ROWS * TILE_ROWS;

        for (long first_key = earliest_key; first_key < end_key; first_key += BLOCK_KEYS) {
            long rows = std::min(BLOCK_KEYS, end_key - first_key);
            // scores (keys, queries) = keys (keys, size) x queries^T (size, queries)
            multiply<PACK>(keys.from(first_key), queries, SET, scores, rows, padded_size, columns);

            for (long key = first_key; key < first_key + rows; key++) {
                // The columns of the queries that see this key. None sees one past the end.
                int first_seeing = key - job.ahead - start;
                int last_seeing = key < length ? key + job.behind - start : -1;
                if (first_seeing <= 0 && last_seeing >= count - 1) {
                    continue;
                }
                for (int column = 0; column < columns; column += LANES) {
                    float* place = scores.at(key - first_key, column);
                    Integers query = lane_numbers() + column;
                    Integers sees = (query >= first_seeing) & (query <= last_seeing);
                    store(place, sees ? load(place) : broadcast(-INFINITY));
                }
            }
            visit(first_key, rows);
        }
    }

    // Multiplies one vector of queries in a matrix of (size, queries), each by its own factor.
    void scale_columns(Matrix matrix, long column, Floats factors) const {
        for (long row = 0; row < padded_size; row++) {
            store(matrix.at(row, column), load(matrix.at(row, column)) * factors);
        }
    }

    // The highest score of each query in the first vector of columns.
    static Floats highest_score(Matrix scores, long rows) {
        // With two running maxima, one comparison need not wait for the one before.
        Floats in_even_rows = broadcast(-INFINITY);
        Floats in_odd_rows = in_even_rows;
        for (long row = 0; row < rows; row += 2) {
            in_even_rows = larger(in_even_rows, load(scores.at(row)));
            in_odd_rows = larger(in_odd_rows, load(scores.at(row + 1)));
        }
        return larger(in_even_rows, in_odd_rows);
    }

    // In the first vector of columns, replaces the scores with the words of their weights after
    // dropout. Returns each query's sum of weights before dropout.
    Floats scores_to_weights(Matrix scores, long first_key, long rows, Floats highest,
                             Dropout dropout) const {
        Floats sums{};
        Floats to_base_2 = broadcast(scale_to_base_2);
        for (long row = 0; row < rows; row += 2) {
            Floats upper = power_of_2<T>((load(scores.at(row)) - highest) * to_base_2);
            Floats lower = power_of_2<T>((load(scores.at(row + 1)) - highest) * to_base_2);
            sums += upper + lower;
            Pack::store_down(scores, row, 0, dropout.apply(first_key + row, upper),
                             dropout.apply(first_key + row + 1, lower));
        }
        return sums;
    }

    // Collects what is known of the LANES queries from a position on.
    QueryVector query_vector_at(long position) const {
        // Past the sequence's end, every weight is zero.
        QueryVector result{{}, {}, {}, Dropout(job, query_index(position))};
        for (long lane = 0; lane < LANES && position < length; lane++, position++) {
            // The weighted mean of the weights' gradients equals the dot product of out and d_out.
            Floats products{};
            for (long i = 0; i < size; i += LANES) {
                products += load(head_rows(job.out).at(position, i), size - i) *
                            load(head_rows(job.d_out).at(position, i), size - i);
            }
            Softmax softmax = job.softmaxes[query_index(position)];
            result.highest[lane] = softmax.highest;
            result.top_weights[lane] = softmax.top_weight;
            result.mean_d_weights[lane] = sum_of_lanes(products);
        }
        return result;
    }

    // Works in place on one vector of columns. `scores` become the words of the weights after
    // dropout. `d_scores` come as those weights' gradients, and become the words of the scores',
    // but for the factor `scale`. It costs less to multiply by that once they have been summed.
    void softmax_backward(Matrix scores, Matrix d_scores, Matrix d_scores_down, long column,
                          long first_key, long rows, QueryVector queries) const {
        Floats to_base_2 = broadcast(scale_to_base_2);
        // The loop's weights are relative to the top one, so these two are multiplied by that.
        Floats kept_factor = queries.top_weights * dropout_scale;
        Floats mean_d_weights = queries.top_weights * queries.mean_d_weights;
        for (long row = 0; row < rows; row += 2) {
            Floats d_score[2];
            UNROLLED for (long i = 0; i < 2; i++) {
                Floats score = load(scores.at(row + i, column));
                Floats weight = power_of_2<T>((score - queries.highest) * to_base_2);
                Floats dropout_factor = queries.dropout.apply(first_key + row + i, kept_factor);
                Floats d_weight = load(d_scores.at(row + i, column)) * dropout_factor;
                d_score[i] = weight * (d_weight - mean_d_weights);
                Pack::store_along(scores, row + i, column, weight * dropout_factor);
                Pack::store_along(d_scores, row + i, column, d_score[i]);
            }
            if (PACK > 1) {
                Pack::store_down(d_scores_down, row, column, d_score[0], d_score[1]);
            }
        }
    }
};

// Calls `work(head, part)` for every part of every head of every sequence.
template <class Work>
void in_parallel(const Job& job, long parts, Work work) {
#pragma omp parallel for schedule(dynamic) num_threads(job.threads)
    for (long task = 0; task < job.sequences * job.heads * parts; task++) {
        static thread_local Workspace workspace;
        if (job.is_bf16) {
            work(Head<Bf16>(job, workspace, task / parts), task % parts);
        } else {
            work(Head<float>(job, workspace, task / parts), task % parts);
        }
    }
}

}  // namespace

extern "C" void attend(const Job* job) {
    long tasks_wanted = TASKS_PER_THREAD * (job->threads - 1);
    long heads_in_all = std::max(1L, job->sequences * job->heads);
    long parts = std::min(tasks_wanted / heads_in_all + 1, MOST_PARTS);
    in_parallel(*job, parts, [=](auto head, long part) { head.forward(part, parts); });
}

// A head is not divided here, since all of its queries add to the same keys' gradients.
extern "C" void attend_backward(const Job* job) {
    in_parallel(*job, 1, [](auto head, long) { head.backward(); });
}
