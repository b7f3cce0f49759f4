"""Simulators that run many copies of an environment side by side. base.py says what each must do."""
