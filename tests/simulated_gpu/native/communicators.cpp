#include "communicators.h"

#include <cstdio>
#include <random>
#include <set>

#include "devices.h"

struct UniqueId {
  char name[128];
};

namespace {

const char* last_error = "";

Result failure(Result result, const char* reason) {
  last_error = reason;
  return result;
}

Result check_that_gpus_differ(const Communicator& communicator) {
  int own_gpu = current_gpu();
  std::vector<int> gpus(communicator.ranks);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < communicator.ranks; peer++) {
    char* own = reinterpret_cast<char*>(&own_gpu);
    char* theirs = reinterpret_cast<char*>(&gpus[peer]);
    transfers.push_back({communicator.channels.to[peer], true, own, sizeof(int), "start"});
    transfers.push_back({communicator.channels.from[peer], false, theirs, sizeof(int), "start"});
  }
  if (Result error = exchange_with_peers(transfers)) return error;
  if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) {
    return failure(kInvalidUsage, "Duplicate GPU detected : two ranks are on one CUDA device");
  }
  return kOk;
}

}  // namespace

Result exchange_with_peers(const std::vector<Transfer>& transfers) {
  if (exchange(transfers)) return kOk;
  return failure(kRemoteError, "socketProgress: Connection closed by remote peer");
}

EXPORT Result ncclGetVersion(int* version) {
  *version = WHEEL_NCCL_VERSION;
  return kOk;
}

EXPORT const char* ncclGetErrorString(Result result) {
  switch (result) {
    case kOk: return "no error";
    case kUnhandledCudaError: return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
    case kInvalidUsage: return "invalid usage (run with NCCL_DEBUG=WARN for details)";
    case kRemoteError: return "remote process exited or there was a network error";
  }
  return "unknown result code";
}

EXPORT const char* ncclGetLastError(Communicator*) { return last_error; }

EXPORT Result ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->name, sizeof id->name, "simulated-nccl-%08x%08x", random(), random());
  return kOk;
}

EXPORT Result ncclCommInitRank(Communicator** created, int ranks, UniqueId id, int rank) {
  if (current_gpu() == settings().failing_gpu) {
    return failure(kUnhandledCudaError, settings().nccl_error.c_str());
  }
  *created = new Communicator{rank, ranks, {}};
  if (!settings().has_values) return kOk;
  (*created)->channels = connect_ranks(id.name, rank, ranks);
  return check_that_gpus_differ(**created);
}

EXPORT Result ncclCommInitRankConfig(Communicator** created, int ranks, UniqueId id, int rank,
                                     void*) {
  return ncclCommInitRank(created, ranks, id, rank);
}

EXPORT Result ncclCommInitRankScalable(Communicator** created, int ranks, int rank, int,
                                       UniqueId* ids, void*) {
  return ncclCommInitRank(created, ranks, ids[0], rank);
}

EXPORT Result ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return kOk;
}

EXPORT Result ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kOk;
}

EXPORT Result ncclCommGetAsyncError(Communicator*, Result* error) {
  *error = kOk;  // every call has reported its own
  return kOk;
}

EXPORT Result ncclCommAbort(Communicator* communicator) {
  shut_down(communicator->channels);
  return kOk;
}

// NCCL may wait here for the other ranks of the node, so this does.
EXPORT Result ncclCommDestroy(Communicator* communicator) {
  if (settings().has_values) check_that_gpus_differ(*communicator);
  return ncclCommAbort(communicator);
}
