"""Taking the number of ranks from the program that started this process."""

import os


def launcher_flags() -> list[str]:
    """Trainer flags that make the processes of ``torchrun`` or ``srun`` the ranks of one run."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        size, devices = (int(os.environ[name]) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    else:  # Only srun sets these. SLURM_NTASKS also reaches a batch script's single process.
        size, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{n}", 1)) for n in ("TASKS", "NODES"))
        devices = size // nodes
    if size == 1:
        return []
    return [f"--trainer.devices={devices}", f"--trainer.num_nodes={size // devices}"]
