"""Makes episodes in worker processes, for collecting, checks, replays and videos alike. Begin with runner.py."""
