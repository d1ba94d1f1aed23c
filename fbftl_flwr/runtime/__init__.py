"""What every part needs while it runs: devices, cores, seeds, progress and errors."""
