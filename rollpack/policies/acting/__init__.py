"""From a network's outputs to actions: tiles, distributions, exploration and each episode's random numbers."""
