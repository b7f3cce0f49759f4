"""The files of an ONNX model: the model itself, and any that hold its weights."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.errors import RefusedError, require
from rollpack.policies.base import SavedPolicy
from rollpack.policies.format_base import PolicyFormat
from rollpack.policies.onnx.binding import MOST_BYTES


class OnnxFormat(PolicyFormat):
    description = "an ONNX model (a .onnx file)"
    suffixes = (".onnx",)
    can_be_portable = True
    most_bytes = MOST_BYTES

    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> SavedPolicy:
        from rollpack.policies.onnx import model_file
        from rollpack.policies.onnx.policy import OnnxPolicy

        model = model_file.parse(content, path)
        external = {}
        for name in model_file.external_files(model, path):
            require(_kept_name(name) in companions, f"{path} keeps its weights in {name}, which is missing")
            file = companions[_kept_name(name)]
            _require_in_folder_of(path, file)
            self.require_small_enough(file)
            external[name] = file.read_bytes()
            refuse_lfs_pointer(external[name], file)
        return OnnxPolicy(model, external, path)

    def checkpoints(self, files: list[str]) -> list[str]:
        """A repository often has its model in a folder, as in onnx/model.onnx."""
        return super().checkpoints(files) or [file for file in files if file.endswith(self.suffixes)]

    def recognises_folder(self, files: list[str]) -> bool:
        return bool(super().checkpoints(files))

    def companions(self, files: list[str], checkpoint: str, content: bytes, where: str) -> dict[str, str]:
        from rollpack.policies.onnx import model_file

        names = model_file.external_files(model_file.parse(content, checkpoint), checkpoint)
        places = {name: (PurePosixPath(checkpoint).parent / name).as_posix() for name in names}
        return {_kept_name(name): place for name, place in places.items()}


def _kept_name(name: str) -> str:
    """A dataset keeps all of a policy's files in one folder."""
    return quote(name, safe="")


def _require_in_folder_of(model: Path, weights: Path) -> None:
    """In a download cache, the model and its weights are both links, into one other folder."""
    require(weights.is_file(), f"{model} keeps its weights in {weights}, which is missing. Copy that file too")
    target = weights.resolve()
    if not target.is_relative_to(model.parent.resolve()) and target.parent != model.resolve().parent:
        raise RefusedError(f"{weights} is a link that leads out of the model's folder. Replace it with a copy.")
