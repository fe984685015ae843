"""A model's tasks, taken together."""

from typing import Any

from mtl_keras.tasks.base import Task


def check_tasks(tasks: Any) -> tuple[Task, ...]:
    """Returns `tasks` as a tuple once their names are distinct and each `given` makes sense."""
    is_list = isinstance(tasks, list | tuple) and len(tasks) > 0
    if not is_list or not all(isinstance(task, Task) for task in tasks):
        raise ValueError(
            "`tasks` must be a list of one or more tasks, such as [mtl.Task.binary('click')]. "
            f"Received: {tasks!r}."
        )
    by_name: dict[str, Task] = {}
    for task in tasks:
        if task.name in by_name:
            raise ValueError(f"`tasks` has two tasks named {task.name!r}. Rename one of them.")
        by_name[task.name] = task
    for task in tasks:
        conditions(task, by_name)
    return tuple(tasks)


def conditions(task: Task, by_name: dict[str, Task]) -> list[Task]:
    """The tasks that `task` is `given`, directly or through others, nearest first."""
    chain = [task]
    while (given := chain[-1].given) is not None:
        options = [
            t.name for t in by_name.values() if isinstance(t, Task.binary) and t not in chain
        ]
        if given not in options:
            raise ValueError(
                f"Task {chain[-1].name!r} has given={given!r}, which must name another binary "
                f"task and must not lead back to itself. Use one of {options}."
            )
        chain.append(by_name[given])
    return chain[1:]
