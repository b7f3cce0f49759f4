"""Recipes, which say what to collect.

    flags and a file  --request.py-->  Recipe  --resolve.py-->  ResolvedRecipe

schema.py has the keys.
"""
