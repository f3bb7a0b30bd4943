"""Checks, before any worker starts, that an interpreter has what a framework needs."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from runners.horovod_build.installed import Installed, installed_in
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import FACTORIES
from twinrun.shared.config.schema import (
    Config,
    Framework,
    is_asynchronous,
    is_built_in,
    side_of,
    uses_horovod,
)
from twinrun.shared.errors import InputError
from twinrun.shared.model import factories
from twinrun.shared.model.advice import KERAS_2_EXTRA

_LIBRARIES = {"tf": ["tensorflow", "keras"], "torch": ["torch"]}


def interpreter(config: Config, framework: Framework) -> str:
    side = side_of(framework)
    named = config.python.on(side)
    if named is None:
        return sys.executable
    if not (found := shutil.which(named)):
        raise InputError(f"python.{side}={named} is not a program. Give an environment's python.")
    return found


def installed_for(config: Config, framework: Framework) -> Installed:
    python = interpreter(config, framework)
    try:
        return installed_in(python)
    except (OSError, ValueError, subprocess.CalledProcessError):
        key = f"python.{side_of(framework)}"
        raise InputError(f"{key}={python} is not Python 3.11 or later.") from None


def require(config: Config, framework: Framework) -> None:
    """Raises if the interpreter or the config does not suit `framework`."""
    python = interpreter(config, framework)
    installed = installed_for(config, framework)
    needed = _libraries(framework) + (["twinrun"] if python != sys.executable else [])
    if missing := [name for name in needed if name not in installed.versions]:
        raise InputError(
            f"framework={framework} needs {' and '.join(missing)}, which {python} lacks. "
            f"Install twinrun there, or set python.{side_of(framework)}."
        )
    if side_of(framework) == "tf" and config.model.keras == "2":
        _require_keras_2(config, framework, installed)
    problem = installed.horovod_problem(needed[0])
    if problem and uses_horovod(framework, config.layout.workers):
        raise InputError(
            f"framework={framework} with several workers needs Horovod. {problem}. Run:\n"
            f"  {shlex.quote(python)} -m runners.install_horovod"
        )
    needs_all_tensors = config.optimizer.global_clipnorm or config.optimizer.on(side_of(framework))
    if is_asynchronous(framework) and config.layout.servers > 1 and needs_all_tensors:
        raise InputError(
            "Each parameter server updates its own tensors, which would change what "
            "optimizer.global_clipnorm or an optimizer of your own does. Set layout.servers=1."
        )
    if is_asynchronous(framework) and config.layout.compression != "none":
        raise InputError(f"layout.compression is for an allreduce, and {framework} has none.")


def _require_keras_2(config: Config, framework: Framework, installed: Installed) -> None:
    if is_built_in(config.model.tf) and not config.script.tf:
        raise InputError("The built-in models are written for Keras 3. Leave out model.keras=2.")
    if "tf_keras" not in installed.versions:
        named = "script.tf" if config.script.tf else f"model.tf={config.model.tf}"
        raise InputError(
            f"{named} runs under Keras 2, so "
            f"{interpreter(config, framework)} needs {KERAS_2_EXTRA}."
        )
    if framework != "tf":
        raise InputError(f"framework={framework} cannot run a Keras 2 model. Use framework=tf.")
    if "bfloat16" in (config.precision, *(config.bench.precisions or ())):
        raise InputError("twinrun cannot run a Keras 2 model in bfloat16. Use float32 or float64.")


def require_nccl(config: Config) -> None:
    has_nccl = installed_for(config, config.framework).horovod_has("nccl")
    if uses_horovod(config.framework, config.layout.workers) and not has_nccl:
        python = shlex.quote(interpreter(config, config.framework))
        raise InputError(
            f"framework={config.framework} on several GPUs needs Horovod with NCCL. Run:\n"
            f"  {python} -m runners.install_horovod layout.device=gpu"
        )


def without_cuda(config: Config, frameworks: Sequence[Framework]) -> list[str]:
    """The libraries that are installed without what they need for a GPU."""
    libraries = {_libraries(each)[0]: installed_for(config, each) for each in frameworks}
    return [name for name, installed in libraries.items() if name not in installed.with_cuda]


def fingerprint(config: Config, frameworks: Sequence[Framework]) -> dict[str, str]:
    """The libraries' versions and the hashes of the user's files. Raises if any is missing."""
    sides = {side_of(framework) for framework in frameworks}
    values = as_flat(config)
    found = {}
    for side in sorted(sides | ({"tf"} if config.model.init == "keras" else set())):
        if not values[f"model.{side}"]:
            raise InputError(f"model.{side} is missing. Set model.{side}=file.py:function.")
        for key in (key for key in FACTORIES if key.endswith(side) and values[key]):
            factories.validate(key, values[key])
            if file := factories.file_of(values[key]):
                found[f"the hash of {file}"] = factories.hash_of(file)[:16]
        if side == "tf" and (weights := config.model.weights):
            factories.require_file("model.weights", Path(weights))
            found[f"the hash of {weights}"] = factories.hash_of(Path(weights))[:16]
    for framework in frameworks:
        require(config, framework)
        versions = installed_for(config, framework).versions
        horovod = ["horovod"] if uses_horovod(framework, config.layout.workers) else []
        keras_2 = ["tf_keras"] if framework == "tf" and config.model.keras == "2" else []
        for name in ("twinrun", *_libraries(framework), *horovod, *keras_2):
            found[f"{name}'s version"] = versions.get(name, "").partition("+")[0]
    return found


def _libraries(framework: Framework) -> list[str]:
    return _LIBRARIES[side_of(framework)] + (["lightning"] if framework == "lightning" else [])
