"""The built-in environments. They are written as a user would write them."""

from covey.rewards.answers import Quantity, final_number, final_quantity
from covey.rewards.builtin import gold_quantities
from covey.tasks.calculator import calculator
from covey.types import Example, Message, Step


class Guessing:
    """Find the row's `answer`. Each wrong guess is told which way to go."""

    def reset(self, example: Example) -> list[Message]:
        self._secret = _gold(example).value
        return example.messages

    def step(self, completion_content: str) -> Step:
        guess = final_number(completion_content)
        if guess == self._secret:
            return Step(reward=1.0, done=True)
        hint = "Give a number" if guess is None else "Higher" if guess < self._secret else "Lower"
        return Step([{"role": "user", "content": hint}])


class Calculating:
    """Give the row's `answer`, after any number of calls to the calculator."""

    tools = (calculator,)

    def reset(self, example: Example) -> list[Message]:
        self._answer = _gold(example)
        return example.messages

    def step(self, completion_content: str) -> Step:
        given = final_quantity(completion_content)
        return Step(reward=float(given is not None and given.matches(self._answer)), done=True)


def _gold(example: Example) -> Quantity:
    if not (golds := gold_quantities(example.answer)):
        raise ValueError(f"the row's answer, {example.answer!r}, is not a number")
    return golds[0]
