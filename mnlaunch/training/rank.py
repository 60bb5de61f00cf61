"""The entry point of a rank: `python -m mnlaunch.training.rank [--rank_config=PATH] [--script=PATH|MODULE] FLAGS`.

It runs the built-in trainer, or the user's script. Under `mnlaunch run` it first connects to its node's agent.
"""

import gc
import os
import sys
import traceback
from pathlib import Path

from wrapt import register_post_import_hook

from mnlaunch.compat.torch.data_workers import survive_stop_signal
from mnlaunch.compat.versions import explaining_imports
from mnlaunch.configs.rank import RANK_FLAG, RankConfig
from mnlaunch.findings import Failure, show
from mnlaunch.training import agent_link, hub_access
from mnlaunch.training.config_file import with_config_file
from mnlaunch.training.process import set_up_environment, this_rank


def main(argv: list[str]) -> None:
    config_path, argv = _take_leading(RANK_FLAG, argv)
    script, flags = _take_leading("--script=", argv)
    heartbeat = this_rank.heartbeat = agent_link.connect_to_agent(echo_output=script is not None)
    agent_link.show_messages(heartbeat)
    try:
        if config_path:
            this_rank.job_config = RankConfig.read(Path(config_path))
        set_up_environment()
        if heartbeat:
            register_post_import_hook(lambda _: survive_stop_signal(), "torch.utils.data")
        with explaining_imports():
            if script:
                _run_script(script, flags)
            else:
                _run_built_in_trainer(flags)
    except Failure as failure:
        if heartbeat:
            agent_link.report_failure(heartbeat, failure)
        sys.stderr = sys.__stderr__  # to the log alone: the console gets the verdict
        show(failure.findings, err=True)
        sys.exit(failure.exit_status)
    except (Exception, KeyboardInterrupt) as error:
        if not heartbeat:
            raise
        agent_link.report_exception(heartbeat, error, _place_of(error, this_rank.script))
        sys.exit(1)


def _take_leading(prefix: str, argv: list[str]) -> tuple[str | None, list[str]]:
    """The value of the first argument, if that starts with `prefix`, and the arguments that are left."""
    if argv and argv[0].startswith(prefix):
        return argv[0].removeprefix(prefix), argv[1:]
    return None, argv


def _run_script(script: str, flags: list[str]) -> None:
    hub_access.before_imports(flags, built_in=False)
    from mnlaunch.training import user_script

    user_script.run(script, flags)


def _run_built_in_trainer(flags: list[str]) -> None:
    flags = with_config_file(flags)
    hub_access.before_imports(flags, built_in=True)
    # Imports make a million objects and no garbage. Without this, each full collection walks over them all.
    gc.disable()
    from mnlaunch.training import sft

    gc.freeze()
    gc.enable()
    sft.main(flags)


def _place_of(error: BaseException, script: str | None) -> str:
    """Where an exception came from: the innermost line of the user's script, or else the innermost of all."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if script:
        in_script = [frame for frame in frames if os.path.abspath(frame.filename) == os.path.abspath(script)]
        frames = in_script or frames
    frame = frames[-1]
    return f"{frame.filename}:{frame.lineno} in {frame.name}"


if __name__ == "__main__":
    main(sys.argv[1:])
