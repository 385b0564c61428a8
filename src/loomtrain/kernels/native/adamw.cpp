// AdamW in one pass over memory, which also scales the gradient, rounds the new weights to bf16 and sums their squares.
#include <cmath>

#include "tiles.h"

struct Update {
    float *weights, *gradients, *means, *squares;
    Bf16* rounded;  // or null
    long size, threads;
    double scale, step, rate, beta1, beta2, eps, decay;
    double squared_norm;  // the result
};

namespace {

constexpr long BLOCK = 1024;  // a longer sum of floats would lose digits

Floats root(Floats values) {
#ifdef __AVX512F__
    return _mm512_sqrt_ps(values);
#else
    return _mm256_sqrt_ps(values);
#endif
}

}  // namespace

extern "C" void adamw(Update* update) {
    const Update u = *update;
    const float scale = u.scale, eps = u.eps, kept = 1 - u.rate * u.decay;
    const float beta1 = u.beta1, beta2 = u.beta2, new_in_mean = 1 - u.beta1, new_in_square = 1 - u.beta2;
    const float step_size = u.rate / (1 - std::pow(u.beta1, u.step));
    const float unbias = 1 / std::sqrt(1 - std::pow(u.beta2, u.step));
    double squared_norm = 0;
#pragma omp parallel for num_threads(u.threads) reduction(+ : squared_norm)
    for (long start = 0; start < u.size; start += BLOCK) {
        Floats sums = {};
        for (long at = start; at < std::min(start + BLOCK, u.size); at += LANES) {
            long left = u.size - at;
            Floats gradient = load(u.gradients + at, left) * scale;
            Floats mean = load(u.means + at, left) * beta1 + gradient * new_in_mean;
            Floats square = load(u.squares + at, left) * beta2 + gradient * new_in_square * gradient;
            Floats weight = load(u.weights + at, left) * kept - mean * step_size / (root(square) * unbias + eps);
            store(u.means + at, mean, left), store(u.squares + at, square, left), store(u.weights + at, weight, left);
            if (u.rounded) store(u.rounded + at, weight, left);
            sums += weight * weight;
        }
        squared_norm += sum_of(sums);
    }
    update->squared_norm = squared_norm;
}
