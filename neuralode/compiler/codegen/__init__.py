"""From loops to the text of C or CUDA."""
