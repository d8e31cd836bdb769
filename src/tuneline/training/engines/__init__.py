"""Where weights, gradients and optimizer state live: on one device, or spread over many."""
