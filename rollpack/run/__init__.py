"""The processes in which episodes are made, for collecting, checks, replays and videos alike."""
