"""Starts ViZDoom's game process so that neither it nor its files outlive this one, however this one ends.

Left alone, a game waits for ever once its owner has been killed. It also reads and writes settings in the working
folder, and keeps three files in /dev/shm. So each game gets a folder of its own, and a guard.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import vizdoom

from rollpack.errors import require

# The guard waits for a line, or for its input to close, as it does even if this process is killed. Then it removes the
# game's files and kills its own process group, which the game has joined. $0 is the game's folder.
_GUARD_SCRIPT = """
trap '' HUP INT TERM USR1 USR2
read -r line
read -r id < "$0/id" && rm -f /dev/shm/ViZDoom*"$id"
rm -rf "$0"
kill -s KILL 0
"""
# ViZDoom runs this in the place of the game. It has made two of its files by then, so their id is noted down at once.
_LAUNCH_SCRIPT = """#!/bin/sh
cd {folder} 2> /dev/null || exit
for argument; do
    [ "$previous" = +viz_instance_id ] && echo "$argument" > id
    previous=$argument
done
exec {command} "$@"
"""
# A shell cannot join a process group. No game may start once the guard has begun to act, as the missing script shows.
_JOIN_THE_GUARD = """
import os, sys
guard, *game = sys.argv[1:]
try:
    os.setpgid(0, int(guard))
    os.stat("launch")
except OSError:
    sys.exit(1)
os.execv(game[0], game)
"""
# ViZDoom's library looks for this file in the working folder, and lets it override every setting.
_OVERRIDING_FILE = "_vizdoom.cfg"


def require_usable_folders() -> None:
    """Raises InputError if the working folder or the temporary one would keep a game from running as it should."""
    require(
        not os.path.exists(_OVERRIDING_FILE),
        f"{_OVERRIDING_FILE} in the working folder would change ViZDoom's tasks. Move it, or work elsewhere",
    )
    temporary = tempfile.gettempdir()
    require(
        sys.platform != "linux" or not os.statvfs(temporary).f_flag & os.ST_NOEXEC,
        f"ViZDoom starts through a script in {temporary}, which is mounted noexec. Set TMPDIR to another folder",
    )


class GameProcess:
    """Runs a game whose settings have been made, until `close` or the end of this process."""

    def __init__(self, game: vizdoom.DoomGame) -> None:
        require_usable_folders()  # The working folder may have changed since the environment was made.
        self._game = game
        folder = tempfile.mkdtemp(prefix="rollpack-doom-")
        # In a group of its own, the guard survives when a worker's whole group is killed.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT, folder], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
        )
        try:
            game.set_vizdoom_path(self._write_launcher(folder))
            game.init()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        try:
            self._game.close()
        finally:
            # It is sent a line, because a process that has been forked from this one may hold its input open.
            self._guard.communicate(b"\n")

    def _write_launcher(self, folder: str) -> str:
        command = [sys.executable, "-I", "-S", "-c", _JOIN_THE_GUARD, str(self._guard.pid), vizdoom.exe_path]
        path = Path(folder, "launch")
        path.write_text(_LAUNCH_SCRIPT.format(folder=shlex.quote(folder), command=shlex.join(command)))
        path.chmod(0o700)
        return str(path)
