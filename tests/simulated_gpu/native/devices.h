// Starting the driver, choosing a device, and the runtime's last error.
#pragma once

#include "common.h"

// Starts the driver, as most calls of the runtime do, and returns why that has failed, if it has.
cudaError_t start_runtime();

// Also makes a context on the current device.
cudaError_t start_context();

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t remember(cudaError_t error);

int current_device();

// Returns the current device's index among all GPUs of the machine, visible or not.
int current_gpu();

// Returns a visible device's index among all GPUs of the machine.
int gpu_of(int device);
