"""Turns an evaluation into the one answer that its job needs. Each kind of job has a module."""

from ....calibration.calibrate import MORE_DECISIONS
from ....calibration.evaluation import Evaluation
from .answer import Answer
from .collection import answer_collection
from .question import Question
from .success_rate import answer_success_rate
from .training import answer_training

__all__ = ["Answer", "Question", "answer"]

FEW_GO_ON = 0.25
"""With a smaller share of episodes that go on after one reply, as after a retry, a task has one turn."""

_ANSWERS = {"training": answer_training, "collection": answer_collection, "evaluation": answer_success_rate}


def answer(evaluation: Evaluation, question: Question) -> Answer:
    going_on = evaluation.aucs[0].alive if evaluation.aucs else 0
    if not going_on:
        reason = (
            f"Every episode ends after one reply, so more of them would change nothing. {MORE_DECISIONS}."
        )
        return Answer("Leave aborts off: the gate had no chance to act.", [reason])
    found = _ANSWERS[question.purpose](evaluation, question)
    if going_on < FEW_GO_ON and not found.lines:
        reason = f"Only {going_on:.1%} of the episodes go on after their first reply. {MORE_DECISIONS}."
        return Answer("Leave aborts off: the gate had little chance to act.", [reason], found.sheet)
    return found
