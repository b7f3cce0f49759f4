"""MuJoCo: the fast path for Gymnasium's tasks, rendering, and the check for an unstable simulation."""
