"""Import the user's code, which a setting names as `module:name`."""

import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tire_torchrl.errors import InputError


def import_user_module(name: str, description: str) -> ModuleType:
    """Import a module that is installed or in the working directory. `description` names its use in errors."""
    if (working_directory := str(Path.cwd())) not in sys.path:  # a console script's path lacks it
        sys.path.append(working_directory)
    try:
        return import_module(name)
    except Exception as error:  # Importing executes the module.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        if frames:
            location = f"{frames[-1].filename}, line {frames[-1].lineno}"
            cause = f"importing {name!r} raised {type(error).__name__} at {location}: {error}"
        elif isinstance(error, SyntaxError):
            cause = f"{name!r} has a SyntaxError: {error}"
        else:
            cause = f"{error}; module {name!r} must be installed, or in the working directory"
        raise InputError(f"cannot load {description}: {cause}") from error


def import_object(reference: str, option: str) -> Any:
    """Return the class or function that `reference`, a `module:Class` string, names as the value of `option`."""
    module_name, _, attribute = reference.partition(":")
    description = f"{option} {reference}"
    if not (module_name and attribute):
        raise InputError(
            f"cannot load {description}; write module:Class, for a file module.py in the working directory"
        )
    value = getattr(import_user_module(module_name, description), attribute, None)
    if not callable(value):
        raise InputError(f"cannot load {description}: {module_name!r} has no class {attribute!r}; write module:Class")
    return value
