"""What stochastic and delay equations add on the way from `solve` to the loop."""
