// NCCL's types of element, and its arithmetic on them.
#pragma once

#include "common.h"

// Both as nccl.h numbers them.
enum Type { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64, kBfloat16 };
enum Operation { kSum, kProduct, kMaximum, kMinimum, kAverage };

size_t size_of(Type type);

std::string name_of(Type type);

std::string name_of(Operation operation);

// Combines the ranks' parts, which lie end to end. Like a ring, it rounds after every rank.
void reduce_parts(const void* parts, int ranks, size_t elements, Type type, Operation operation,
                  void* result);
