// NCCL's communicators and errors.
#pragma once

#include "channels.h"

// As nccl.h numbers them.
enum Result { kOk = 0, kUnhandledCudaError = 1, kInvalidUsage = 5, kRemoteError = 6 };

struct Communicator {
  int rank;
  int ranks;
  Channels channels;  // none without values, where a rank needs no peers
};

// Does the transfers, and reports a peer that has gone as NCCL would.
Result exchange_with_peers(const std::vector<Transfer>& transfers);
