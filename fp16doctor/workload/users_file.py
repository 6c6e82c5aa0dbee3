"""Stands for the user's model file in a process that has not run it, such as a DataLoader's spawned worker."""

import os
from pathlib import Path

from fp16doctor.workload import model_file

if model_file.PATH_VARIABLE in os.environ:
    # It takes this module's place in `sys.modules`.
    model_file.execute(Path(os.environ[model_file.PATH_VARIABLE]))
