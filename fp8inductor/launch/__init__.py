"""What `fp8inductor run` adds to a script's process, and to the processes that it starts."""
