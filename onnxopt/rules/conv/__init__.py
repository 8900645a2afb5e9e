"""Other ways to compute a convolution. Which is fastest depends on the CPU, so the tuner chooses."""
