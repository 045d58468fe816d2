"""The start-up of the fork server. Only that process imports this module."""

import gc
import os
import signal
from functools import partial
from importlib import import_module

MODULES = ["tire_torchrl.recipes.ppo", "tire_torchrl.evaluation.evaluate", "tire_torchrl.envs.minigrid.engine"]
# The server must outlive a signal to the grid's process group, to report the exit of the runs that then save.
BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGTERM}

signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
os.register_at_fork(after_in_child=partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, BLOCKED_SIGNALS))
gc.disable()
for name in MODULES:
    import_module(name)
gc.freeze()
gc.enable()
