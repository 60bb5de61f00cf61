"""Records the options of TRL's own scripts, for mnlaunch/validation/trl_scripts.py."""

import dataclasses
import importlib

from mnlaunch.configs.files import as_json
from mnlaunch.job.script import TRL_SCRIPTS
from mnlaunch.validation.trl_scripts import SCRIPTS


def defaults_of(script):
    """Each option that the script's parser takes, with its default."""
    parser = importlib.import_module(TRL_SCRIPTS + script).make_parser()
    fields = [field for options in parser.dataclass_types for field in dataclasses.fields(options)]
    return {field.name: field.default for field in fields if field.init}


def record():
    defaults = {script: defaults_of(script) for script in SCRIPTS}
    shared = set.intersection(*map(set, defaults.values()))
    own = {}
    generations = {}
    for script, options in defaults.items():
        own[script] = sorted(options.keys() - shared)
        if "num_generations" in options:
            generations[script] = options["num_generations"]
    return as_json({"shared": sorted(shared), "own": own, "num_generations": generations})
