// A dropout mask from numpy's SFC64 generator. The bits are those that cpu_dropout.py draws without this file.
#include <cstdint>

struct Mask {
    uint64_t a, b, c, counter;  // the generator's state
    bool* kept;
    long pairs, threshold;
};

extern "C" void dropout_mask(const Mask* mask) {
    auto [a, b, c, counter, kept, pairs, threshold] = *mask;
    for (long pair = 0; pair < pairs; pair++) {
        uint64_t draw = a + b + counter++;
        a = b ^ b >> 11;
        b = c + (c << 3);
        c = (c << 24 | c >> 40) + draw;
        kept[2 * pair] = uint32_t(draw) >= threshold;
        kept[2 * pair + 1] = uint32_t(draw >> 32) >= threshold;
    }
}
