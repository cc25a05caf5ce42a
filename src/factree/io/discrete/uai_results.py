"""The UAI competitions' query files, and their result files: a task's name, then its solution."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from factree.discrete.domain import MOST_STATES, MOST_VARIABLES, repeated
from factree.discrete.model import Model
from factree.discrete.results import Beliefs, Explanation, Posterior
from factree.errors import InvalidValueError
from factree.io.discrete.formats import TASK_NAMES, Task
from factree.io.discrete.text import Source, Words, spelt
from factree.runtime.arrays import Floats

_NEXT_SOLUTION = "-BEGIN-"


class Result(NamedTuple):
    """A UAI result file's task, and the one field that it fills. Variables go by number."""

    task: Task
    log_evidence: float | None = None  # PR; a natural logarithm, where the file's is to base 10
    marginals: list[Floats] | None = None  # MAR
    states: dict[int, int] | None = None  # MPE and MMAP, by position


def read_query(path: Path) -> list[int]:
    words = Words(Source(path))
    variables = words.integers(words.integer("the count of query variables"), "a variable")
    words.finish()
    if len(set(variables)) < len(variables):
        raise words.error(0, f"variable {repeated(variables)} is listed twice.")
    return variables


def query_lines(variables: list[int]) -> Iterator[str]:
    yield spelt([len(variables), *variables], " ")


def _skip_sample_count(words: Words, task: Task) -> None:
    """Until 2012 a solution began with a count of evidence samples. A count of variables may be
    1 too, but the solution is then shorter."""
    rest = words.words[words.taken :]
    if len(rest) > 1 and rest[0] == "1":
        states = int(rest[1]) if rest[1].isdecimal() and len(rest[1]) < 19 else 0
        words.taken += len(rest) != {"PR": 1, "MPE": 2, "MMAP": 3, "MAR": 2 + states}[task]


def _read_log10(words: Words) -> float:
    (word,) = words.take(1, "the logarithm of the partition function")
    try:
        if (log10 := float(word)) < math.inf:
            return log10
    except ValueError:
        pass
    raise words.error(words.taken - 1, f"expected a logarithm, found {word[:40]!r}.")


def _read_marginals(words: Words, count: int) -> list[Floats]:
    marginals = []
    for variable in range(count):
        owner = f"the marginal of variable {variable}"
        size = words.integer(f"the count of states of variable {variable}", 1, MOST_STATES)
        marginals.append(np.array(words.source.numbers(words.take(size, owner), 0, owner)))
    return marginals


def _read_solution(words: Words, task: Task) -> Result:
    if task == "PR":
        return Result(task, log_evidence=_read_log10(words) * math.log(10))
    count = words.integer("the count of variables", 0, MOST_VARIABLES)
    if task == "MAR":
        return Result(task, marginals=_read_marginals(words, count))
    if task == "MPE":
        return Result(task, states=dict(enumerate(words.integers(count, "a state"))))
    return Result(task, states=words.assignment(count))


def read_result(path: Path) -> Result:
    """A solver that improves on its solution appends another, so the last one counts."""
    words = Words(Source(path))
    wanted = f"one of {', '.join(TASK_NAMES)}"
    if (task := TASK_NAMES.get(words.take(1, wanted)[0].upper())) is None:
        raise words.source.unexpected(0, wanted)
    for place, word in enumerate(words.words):
        if word.upper() == _NEXT_SOLUTION:
            words.taken = place + 1
    _skip_sample_count(words, task)
    result = _read_solution(words, task)
    words.finish()
    return result


def result_of(model: Model, answer: Posterior | Beliefs | Explanation, task: Task | None) -> Result:
    """By default, the task is the one that keeps most of the answer."""
    if task is not None and task not in get_args(Task):
        raise InvalidValueError(f"task must be one of {', '.join(get_args(Task))}, not {task!r}.")
    if not isinstance(answer, Posterior | Beliefs | Explanation):
        raise InvalidValueError(f"Only the result of a query is written, not {answer!r}.")
    names = model.variables
    domain = model._domain
    if isinstance(answer, Explanation):
        numbers = map(domain.number, answer.states)
        states = {v: domain.state(v, answer.states[names[v]]) for v in numbers}
        if task in (None, "MPE") and len(states) == len(names):
            return Result("MPE", states=dict(sorted(states.items())))
        if task in (None, "MMAP"):
            return Result("MMAP", states=states)
    elif isinstance(answer, Posterior) and task == "PR":
        return Result("PR", log_evidence=answer.log_evidence)
    elif task in (None, "MAR") and len(answer.marginals) == len(names):
        return Result("MAR", marginals=[answer.marginals[name] for name in names])
    raise InvalidValueError(
        f"A {task or 'MAR'} file cannot hold this {type(answer).__name__}. PR takes the result of "
        "infer, MAR the marginals of all variables, MPE the most probable states of all, and MMAP "
        "those of some."
    )


def result_lines(result: Result) -> Iterator[str]:
    yield result.task
    if result.log_evidence is not None:
        yield repr(float(result.log_evidence) / math.log(10))
    elif result.marginals is not None:
        shares = (f"{len(own)} {spelt(own, ' ')}" for own in result.marginals)
        yield " ".join([str(len(result.marginals)), *shares])
    elif result.states is not None:
        pairs = [number for pair in result.states.items() for number in pair]
        yield spelt([len(result.states), *(pairs if result.task == "MMAP" else pairs[1::2])], " ")
