// What all parts of the library share: its switches, its counters, and how it reports a fault.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Model {
  const char* key;  // as SIMULATED_GPU_MODEL names it
  const char* name;
  int major;
  int minor;
  int kernels;  // the architecture of the kernels that it runs: torch has none for the L4's own
  int processors;
  int threads_per_processor;
  int shared_kib;  // the most that a block may ask for
  long memory_mib;
};

// The SIMULATED_GPU variables, as a process finds them when it first asks.
struct Settings {
  int gpus;
  Model model;
  int driver_version;
  int failing_gpu;
  std::string nccl_error;
  bool has_values;
};

const Settings& settings();

// In the order of `Counts` in library.py.
enum Counter {
  kLaunches,
  kCompiledLaunches,
  kCollectives,
  kCollectiveBytes,
  kHostWaits,
  kCudnnPlans,
  kCounters
};

void count(Counter counter, long amount = 1);

// Whether this thread is inside an operator whose values Python is about to compute.
bool is_inside_operator();

// Ends the process, so that no handler of errors can hide the fault. Python then shows its stack.
[[noreturn]] void fail(const std::string& message);
