"""Recipes: their keys, how flags override them, and how they are resolved into something that can make episodes."""
