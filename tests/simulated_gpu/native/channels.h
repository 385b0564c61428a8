// Moving bytes between the ranks of a communicator, through Unix sockets that have no file.
//
// A send ends only once its receiver has asked for it. That is stricter than NCCL, whose calls
// return at once, so an order of calls that could deadlock on GPUs does so here.
#pragma once

#include <vector>

#include "common.h"

// A rank's sockets: one to each rank and one from each, itself included.
struct Channels {
  std::vector<int> to;
  std::vector<int> from;
};

struct Transfer {
  int socket;
  bool is_send;
  char* start;
  size_t size;
  std::string call;  // such as "all-reduce of 8 x float32"; both ends must give the same
};

// Returns once all ranks have called it with the same name.
Channels connect_ranks(const std::string& name, int rank, int ranks);

// Makes the peers' transfers with this rank fail, and this rank's own too.
void shut_down(const Channels& channels);

// Does all the transfers at once, those of one socket in order. Returns false if a peer has gone.
bool exchange(const std::vector<Transfer>& transfers);
