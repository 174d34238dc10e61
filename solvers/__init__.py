"""Time steppers, step control, dense output, events and the solver loop."""
