"""A count of the learning code's steps, by which a daemon tells a stuck trainer from a slow one."""

steps = 0
optimiser_steps = 0


def note_step() -> None:
    """Call this after each small piece of work, such as a batch that was loaded, trained on or scored."""
    global steps
    steps += 1


def note_optimiser_step() -> None:
    """Count a step that also shows that a whole batch has been trained on."""
    global optimiser_steps
    optimiser_steps += 1
    note_step()
