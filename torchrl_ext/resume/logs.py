"""Take the steps that a killed run made after its last save out of its logs.

The resumed run makes those steps again, and a curve would otherwise have two values for each.
"""

from pathlib import Path

from torchrl.record import CSVLogger, TensorboardLogger


def drop_steps_after(logger: object, step: int) -> None:
    """Drop the scalars after ``step`` from TensorBoard's files and from CSV files.

    Other loggers have no way to take a value back, and are left alone.
    """
    if isinstance(logger, TensorboardLogger):
        # The writer opens a new file at its next value, with a mark by which readers drop them.
        logger.experiment.close()
        logger.experiment.purge_step = step + 1
    elif isinstance(logger, CSVLogger):
        for file in Path(logger.experiment.log_dir, "scalars").rglob("*.csv"):
            # A kill may have left half a line at the end.
            *lines, torn = file.read_text().split("\n")
            kept = [f"{line}\n" for line in lines if float(line.partition(",")[0]) <= step]
            if torn or len(kept) < len(lines):
                file.write_text("".join(kept))
