"""Sets up a simulated NVIDIA driver below pynvml. No part of the daemon imports this."""
