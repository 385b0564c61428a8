#include "common.h"

#include <sys/resource.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace {

const Model kModels[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 90, 132, 2048, 227, 81090},
    {"a100", "NVIDIA A100-SXM4-80GB", 8, 0, 80, 108, 2048, 163, 81153},
    {"b200", "NVIDIA B200", 10, 0, 100, 148, 2048, 227, 182632},
    {"l4", "NVIDIA L4", 8, 9, 86, 58, 1536, 99, 22563},
    {"t4", "Tesla T4", 7, 5, 75, 40, 1024, 64, 14912},
};

std::atomic<long> counters[kCounters];
thread_local int operator_depth = 0;

std::string text_variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? value : otherwise;
}

long number_variable(const char* name, long otherwise) {
  std::string text = text_variable(name, "");
  if (text.empty()) return otherwise;
  char* end = nullptr;
  long number = std::strtol(text.c_str(), &end, 10);
  if (*end) fail(std::string(name) + " must be a whole number, not " + text + ".");
  return number;
}

Model chosen_model() {
  std::string key = text_variable("SIMULATED_GPU_MODEL", "h100");
  std::string known;
  for (const Model& model : kModels) {
    if (key == model.key) return model;
    known += std::string(" ") + model.key;
  }
  fail("SIMULATED_GPU_MODEL=" + key + " is unknown. Use one of:" + known + ".");
}

Settings* read_settings() {
  auto* found = new Settings;
  found->gpus = number_variable("SIMULATED_GPUS", 1);
  found->model = chosen_model();
  found->model.memory_mib = number_variable("SIMULATED_GPU_MEMORY_MIB", found->model.memory_mib);
  found->driver_version = number_variable("SIMULATED_GPU_DRIVER", WHEEL_CUDA_VERSION);
  found->failing_gpu = number_variable("SIMULATED_GPU_FAILING_NCCL", -1);
  found->nccl_error = text_variable("SIMULATED_GPU_NCCL_ERROR", "Cuda failure 'unknown error'");
  found->has_values = number_variable("SIMULATED_GPU_VALUES", 1) != 0;
  return found;
}

}  // namespace

const Settings& settings() {
  // Like all state here it is never destroyed, since torch still calls us while the process exits.
  static const Settings* found = read_settings();
  return *found;
}

void count(Counter counter, long amount) { counters[counter] += amount; }

bool is_inside_operator() { return operator_depth > 0; }

void fail(const std::string& message) {
  std::fprintf(stderr, "Simulated GPU: %s\n", message.c_str());
  rlimit no_core_file = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  std::abort();
}

EXPORT long simulator_counter(int counter) { return counters[counter]; }

EXPORT void simulator_enter_operator() { operator_depth++; }

EXPORT void simulator_leave_operator() { operator_depth--; }

EXPORT int simulator_is_inside_operator() { return is_inside_operator(); }

// The generated stubs call this.
EXPORT void simulator_missing(const char* function) {
  fail(std::string(function) + " is not simulated. Add it to tests/simulated_gpu/native/.");
}
