"""Recipes, the planning of missing episodes, the worker and the executors."""
