"""Policy loaders, networks and action distributions. They know nothing of simulators."""
