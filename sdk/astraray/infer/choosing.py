"""Which engine and device get a model. A choice that took timing is remembered."""

from __future__ import annotations

import contextlib
import functools
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from astraray.errors import InvalidInput
from astraray.infer import cache
from astraray.infer.candidates import Candidate, Wish
from astraray.infer.engine import CannotRun, Session, log, reason
from astraray.infer.tensors import Arrays, describe, made_up
from astraray.infer.trials import Trial, compare, race, stopwatch

TOLERANCE, REDUCED_TOLERANCE = 1e-3, 5e-2


@dataclass(frozen=True)
class Choice:
    winner: Candidate
    session: Session
    trials: tuple[Trial, ...] = ()


def choose(wish: Wish) -> Choice:
    candidates, obstacles = wish.candidates(wish.device)
    if len({one.engine for one in candidates}) < 2 and len(_present(wish, candidates)[0]) < 2:
        return _contest(wish, candidates, obstacles)
    file = wish.choice_file(candidates)
    if choice := _recall(wish, candidates, file):
        return choice
    # One process times while the others wait, since they would spoil each other's figures.
    with cache.lock(file):
        if choice := _recall(wish, candidates, file):
            return choice
        choice = _contest(wish, candidates, obstacles)
        if _is_lasting(choice):
            record = {"winner": str(choice.winner), "trials": [asdict(trial) for trial in choice.trials]}
            cache.write(file, json.dumps(record, indent=2).encode())
        return choice


def _is_lasting(choice: Choice) -> bool:
    """A GPU that failed may only have been full, which must not condemn the model to the CPU for good."""
    gpu_failed = any(trial.device != "cpu" and trial.problem and trial.difference is None for trial in choice.trials)
    return bool(choice.trials) and (choice.winner.on_gpu or not gpu_failed)


def _recall(wish: Wish, candidates: list[Candidate], file: Path) -> Choice | None:
    if (kept := cache.read(file)) is None:
        return None
    record = json.loads(kept)
    winner = next(one for one in candidates if str(one) == record["winner"])
    with contextlib.suppress(CannotRun):
        if not wish.lacks(winner):
            trials = tuple(Trial(**trial) for trial in record["trials"])
            return Choice(winner, wish.open(winner, reduced=wish.reduced), trials)
    return None


def _present(wish: Wish, candidates: list[Candidate]) -> tuple[list[Candidate], dict[Candidate, str]]:
    absent = {one: why for one in candidates if (why := wish.lacks(one))}
    return [one for one in candidates if one not in absent], absent


def _contest(wish: Wish, candidates: list[Candidate], obstacles: list[str]) -> Choice:
    present, absent = _present(wish, candidates)
    sessions: dict[Candidate, Session] = {}
    failed = {one: why for one, why in absent.items() if not one.on_gpu}
    misfit = None
    for one in present:
        try:
            sessions[one] = wish.open(one, reduced=wish.reduced)
        except CannotRun as error:
            failed[one] = error.message
        except InvalidInput as error:  # perhaps only for this form of the model
            failed[one], misfit = error.message, misfit or error
    if not sessions:
        raise misfit or wish.failure([*(f"{one}: {why}" for one, why in (absent | failed).items()), *obstacles])
    trials = [Trial(one.engine, one.device, problem=why) for one, why in failed.items()]
    if len(sessions) == 1 and not failed:
        return Choice(*sessions.popitem())

    reference = _reference(wish, sessions)
    example = wish.example
    try:
        example = made_up(reference.inputs) if example is None else example
        expected = reference.run(example)
    except Exception as error:
        if wish.example is not None:
            raise wish.failure([f"the example, {describe(wish.example)}, fails: {reason(error)}"]) from error
        winner = max(sessions, key=lambda one: one.on_gpu)
        log.warning(
            "%s runs with %s, untimed, since it refuses made-up inputs (%s). Pass example= to load.",
            *(wish.path, winner, reason(error)),
        )
        return Choice(winner, sessions[winner])

    tolerance = _tolerance(wish, expected)
    verdicts = {one: compare(session, example, expected, tolerance) for one, session in sessions.items()}
    agreeing = [one for one in sessions if not verdicts[one][1]]
    all_cpu = {one: wish.engines[one.engine].in_process and not one.on_gpu for one in agreeing}
    seconds = race(
        {one: functools.partial(stopwatch, sessions[one], example, all_cpu=all_cpu[one]) for one in agreeing}
    )
    trials += [Trial(one.engine, one.device, seconds.get(one), *verdicts[one]) for one in sessions]
    if not seconds:
        raise wish.failure([str(trial) for trial in trials])
    winner = min(seconds, key=seconds.__getitem__)
    return Choice(winner, sessions[winner], tuple(trials))


def _reference(wish: Wish, sessions: dict[Candidate, Session]) -> Session:
    """Return the first engine that loads the model on the CPU, or else on any device, in full precision."""
    for one in (*wish.candidates("cpu")[0], *sessions):
        if one in sessions and not wish.reduced:
            return sessions[one]
        with contextlib.suppress(CannotRun, InvalidInput):
            return wish.open(one, reduced=False)
    return next(iter(sessions.values()))


def _tolerance(wish: Wish, expected: Arrays) -> float:
    if wish.tolerance is not None:
        return wish.tolerance
    halves = any(np.asarray(array).dtype == np.float16 for array in expected.values())
    return REDUCED_TOLERANCE if wish.reduced or halves else TOLERANCE
