"""Worker processes on one machine, and the pool that hands them episode ids."""
