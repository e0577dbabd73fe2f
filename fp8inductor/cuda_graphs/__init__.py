"""`cuda_graphs`: replays the compiled graphs of a prepared model from CUDA graphs."""
