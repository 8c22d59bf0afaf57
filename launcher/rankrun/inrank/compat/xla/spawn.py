from . import run_in_place as run_in_place
