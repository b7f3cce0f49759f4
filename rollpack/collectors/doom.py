"""Sample Factory's single-agent ViZDoom tasks."""

from rollpack.collectors.gymnasium import GymnasiumFamily
from rollpack.collectors.settings import GymnasiumKeys


class DoomFamily(GymnasiumFamily):
    def claims(self, env: GymnasiumKeys) -> bool:
        return False
