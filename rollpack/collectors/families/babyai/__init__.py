"""BabyAI's levels, with minigrid's bot as their expert."""
