# Add this after either of the other files to give every service the host's GPUs.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  server: *gpu
  client-0: *gpu
  client-1: *gpu
  client-2: *gpu
