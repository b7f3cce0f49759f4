"""The formats of saved policies that rollpack reads, and which of them a file or folder has."""

from pathlib import Path

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.errors import InputError
from rollpack.policies.base import PolicyFormat
from rollpack.policies.onnx.policy import OnnxFormat
from rollpack.policies.safe_loading import ROUTES_FOR_TORCH, TORCH_SUFFIXES
from rollpack.policies.sample_factory.format import SampleFactoryFormat
from rollpack.policies.sb3.format import Sb3Format

# To add a format, list it here. Where two recognise the same file or folder, the earlier wins.
FORMATS: list[PolicyFormat] = [SampleFactoryFormat(), Sb3Format(), OnnxFormat()]


def read_checkpoint(path: Path) -> bytes:
    for policy_format in FORMATS:
        if path.name.endswith(policy_format.suffixes):
            policy_format.require_small_enough(path)
    return path.read_bytes()


def format_of_checkpoint(path: Path, content: bytes) -> PolicyFormat:
    for policy_format in FORMATS:
        if policy_format.recognises(path.name, content):
            return policy_format
    refuse_lfs_pointer(content, path)
    raise unrecognised(path)


def format_of_folder(files: list[str], where: str, checkpoint: str | None = None) -> PolicyFormat:
    """The likeliest format for a folder with these files.

    `checkpoint` is the file that the user has asked for, if any.
    """

    def evidence(policy_format: PolicyFormat) -> tuple[bool, bool, bool]:
        # Checkpoints count for more than the rest, since a file such as config.json may lie beside anything.
        found = policy_format.checkpoints(files)
        return checkpoint in found, bool(found), policy_format.recognises_folder(files)

    likeliest = max(FORMATS, key=evidence)
    if not any(evidence(likeliest)):
        raise unrecognised(where)
    return likeliest


def unrecognised(what: object) -> InputError:
    if str(what).endswith(TORCH_SUFFIXES):
        return InputError(f"{what} is not in a Sample Factory experiment. {ROUTES_FOR_TORCH}")
    return InputError(f"{what} is not a policy that rollpack recognises. {what_a_policy_can_be()}")


def what_a_policy_can_be() -> str:
    descriptions = "; ".join(policy_format.description for policy_format in FORMATS)
    return f"A policy can be {descriptions}; py:MODULE:FACTORY; `expert`; or `random`."
