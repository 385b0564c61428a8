#include "reduce.h"

#include <cstdint>
#include <cstring>

namespace {

const char* const kNames[] = {"int8",   "uint8",   "int32",   "uint32",  "int64",
                              "uint64", "float16", "float32", "float64", "bfloat16"};
const char* const kOperationNames[] = {"sum", "product", "maximum", "minimum", "average"};
const size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

// The upper half of a float.
struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    uint32_t to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bool is_nan = value != value;
    bits = is_nan ? 0x7fc0 : (wide + to_nearest_even) >> 16;
  }

  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

[[noreturn]] void fail_on(Operation operation) {
  fail("NCCL's operation " + std::to_string(operation) + " is not simulated.");
}

template <typename Element>
Element combine(Element first, Element second, Operation operation) {
  bool second_is_nan = second != second;  // NCCL's maximum and minimum pass over a NaN
  switch (operation) {
    case kSum:
    case kAverage: return first + second;
    case kProduct: return first * second;
    case kMaximum: return first > second || second_is_nan ? first : second;
    case kMinimum: return first < second || second_is_nan ? first : second;
  }
  fail_on(operation);
}

template <typename Element>
void reduce_as(const void* parts, int ranks, size_t elements, Operation operation, void* result) {
  const Element* values = static_cast<const Element*>(parts);
  for (size_t index = 0; index < elements; index++) {
    Element total = values[index];
    for (int rank = 1; rank < ranks; rank++) {
      total = combine(total, values[rank * elements + index], operation);
    }
    if (operation == kAverage) total = total / ranks;
    static_cast<Element*>(result)[index] = total;
  }
}

void check_is_known(Type type) {
  if (type > kBfloat16) fail("NCCL's type " + std::to_string(type) + " is not simulated.");
}

}  // namespace

size_t size_of(Type type) {
  check_is_known(type);
  return kSizes[type];
}

std::string name_of(Type type) {
  check_is_known(type);
  return kNames[type];
}

std::string name_of(Operation operation) {
  if (operation > kAverage) fail_on(operation);
  return kOperationNames[operation];
}

void reduce_parts(const void* parts, int ranks, size_t elements, Type type, Operation operation,
                  void* result) {
  switch (type) {
    case kInt8: return reduce_as<int8_t>(parts, ranks, elements, operation, result);
    case kUint8: return reduce_as<uint8_t>(parts, ranks, elements, operation, result);
    case kInt32: return reduce_as<int32_t>(parts, ranks, elements, operation, result);
    case kInt64: return reduce_as<int64_t>(parts, ranks, elements, operation, result);
    case kFloat32: return reduce_as<float>(parts, ranks, elements, operation, result);
    case kFloat64: return reduce_as<double>(parts, ranks, elements, operation, result);
    case kBfloat16: return reduce_as<Bfloat16>(parts, ranks, elements, operation, result);
    default: fail("A reduction of " + name_of(type) + " is not simulated.");
  }
}
