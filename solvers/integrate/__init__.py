"""The loop that runs a method: step control, dense output, events and mass matrices."""
