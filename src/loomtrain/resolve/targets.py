"""Importing the user's own code, which a config names with `_target_`.

Nothing that a checkpoint says is ever passed here.
"""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from loomtrain.config.schema import Config
from loomtrain.errors import UserError
from loomtrain.specs import families

# This makes the module a package. Each folder of the user's is imported as a package within it.
__path__: list[str] = []


class _FolderFinder:
    """Lets Python import a folder as a package whose name spells the folder's path in hex.

    So any process can unpickle the classes in it, and no two files share a module's name.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        parent, _, spelled_folder = name.rpartition(".")
        if parent != __name__:
            return None
        folder = os.fsdecode(bytes.fromhex(spelled_folder))
        sys.path.append(folder)  # a file may import the files beside it by their plain names
        spec = ModuleSpec(name, loader=None, is_package=True)
        spec.submodule_search_locations = [folder]
        return spec


sys.meta_path.append(_FolderFinder())


def located(target: str, folders: Sequence[Path]) -> str:
    """Spell a target as `/path/file.py:Name`, if its file is in one of the folders.

    It then means the same from any directory. Any other target is left to Python's import.
    """
    separator = ":" if ":" in target else "."
    module, _, name = target.rpartition(separator)
    if name == "py":  # a file without a name in it, which `load` refuses
        return target

    # Unlike Path's methods, these functions do not raise on an odd name.
    if module.endswith(".py"):
        files = [os.path.expanduser(module)]  # noqa: PTH111
    else:
        stem = module.replace(".", "/")
        files = [f"{stem}.py", f"{stem}/__init__.py"]
    for folder in folders:
        for file in files:
            if os.path.isfile(folder / file):  # noqa: PTH113
                return f"{(folder / file).resolve()}:{name}"
    return target


def load(key: str, target: str) -> Any:
    """Import what a `located` target names. `key` is its setting, for messages."""
    file, _, name = target.rpartition(":")
    names_a_file = file.endswith(".py")
    if names_a_file and not os.path.isfile(file):  # noqa: PTH113
        raise UserError(f"{key}._target_ names {file}, which does not exist. Check the path.")

    # Or `torch.cuda.is_available()` in the file would start CUDA, and no rank could be forked.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    try:
        if not names_a_file:
            return resolve_name(target)
        module = import_module(_module_name_of(Path(file).absolute()))
        found = getattr(module, name, None)
    except Exception as error:  # whatever the user's file raises
        raise UserError(f"{key}._target_={target} cannot be imported: {_explain(error)}") from error
    if found is None:
        raise UserError(
            f"{key}._target_ names {name}, which {file} does not define. Check the name."
        )
    return found


def register_family(target: str) -> None:
    """Make the family that a `located` target names known to this process."""
    families.register(load("model.family", target))


def register_users_family(config: Config) -> None:
    """Make the config's `model.family`, if it has one, known to this process.

    No `Architecture` of that family can be made or used in a process before this.
    """
    if config.model.family:
        register_family(config.model.family["_target_"])


def import_root_of(file: Path) -> Path:
    """Return the folder that a file is imported from: the first around it that is no package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def _module_name_of(file: Path) -> str:
    root = import_root_of(file)
    spelled_root = os.fsencode(root).hex()
    names = file.relative_to(root).with_suffix("").parts
    return ".".join([__name__, spelled_root, *names]).removesuffix(".__init__")


def _explain(error: Exception) -> str:
    """Say what an import raised and where, and what to do about it."""
    cause = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    module_frames = [frame for frame in frames if frame.name == "<module>"]
    if module_frames:
        innermost = module_frames[-1]
        return f"{cause} in line {innermost.lineno} of {innermost.filename}. Correct that."
    if isinstance(error, SyntaxError):
        return f"{cause}. Correct that."
    return f"{cause}. Write package.module.Name or path/to/file.py:Name."
