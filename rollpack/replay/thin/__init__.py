"""Thin files, which leave out whatever a replay can make again."""
