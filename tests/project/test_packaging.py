import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_the_wheel_and_a_git_url_each_collect_both_demos(tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, binaries = tmp_path / "source", tmp_path / "venv/bin"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
        run("git", *step.split(), cwd=source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    run(sys.executable, "-m", "venv", "venv")

    for index, requirement in enumerate([next(tmp_path.glob("*.whl")), f"git+{source.as_uri()}"]):
        run(binaries / "pip", "install", "--no-compile", requirement)
        for demo in ("pong", "hopper"):
            flags = ["--episodes", "2", "--set", "env.max_episode_steps=50"]
            assert "complete" in run(binaries / "rollpack", "collect", f"demo:{demo}", "-o", f"{demo}{index}", *flags)
        run(binaries / "rollpack", "report", f"pong{index}", "-o", "page.html")
        run(binaries / "pip", "uninstall", "--yes", "rollpack")
    assert "torch" not in run(binaries / "pip", "list")
