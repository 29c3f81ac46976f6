"""When every group is wrong, tell a hard task from answers that the reward cannot read."""

import re
from collections.abc import Sequence

from covey.display.terminal import one_line
from covey.rewards.answers import final_number
from covey.watch.symptoms import Finding

Reply = tuple[str, str | None]
"""A completion that was marked wrong, and its row's gold answer."""

_SOME, _FEWEST, _NEARLY_ALL = 0.05, 2, 0.9


def explain(finding: Finding, replies: Sequence[Reply]) -> Finding:
    """A better account of `too_hard`, if the replies give one."""
    known = [(text, gold) for text, gold in replies if gold]
    if finding.key != "too_hard" or not known:
        return finding
    right = [(text, gold) for text, gold in known if _ends_with(text, gold)]
    if len(right) >= max(_SOME * len(known), _FEWEST):
        text, gold = right[0]
        sign = (
            f"Yet {len(right)} of {len(known)} completions that were marked wrong end with the "
            f'gold answer, such as "{one_line(text, 80)}" for "{one_line(gold, 40)}".'
        )
    elif (blank := sum(_lacks_number(*reply) for reply in known)) >= _NEARLY_ALL * len(known):
        sign = f"The gold answers are numbers, but {blank} of {len(known)} completions hold none."
    else:
        return finding
    return Finding(
        "unread",
        "The reward cannot read the model's answers",
        f"{finding.evidence} {sign}",
        "Ask for the form that the reward expects, in data.system or the prompt, or name a more "
        "lenient one in rewards, such as number or math. Try it with `covey score`.",
    )


def _ends_with(text: str, gold: str) -> bool:
    if _is_number(gold):
        return final_number(text) == final_number(gold)
    last_line = text.strip().rpartition("\n")[2]
    # "A" is an option's letter, and "a" only a word.
    flags = re.IGNORECASE if len(gold.strip()) > 1 else re.NOFLAG
    return bool(re.search(rf"(?<!\w){re.escape(gold.strip())}(?!\w)", last_line, flags))


def _lacks_number(text: str, gold: str) -> bool:
    return _is_number(gold) and not any(map(str.isdigit, text))


def _is_number(gold: str) -> bool:
    return final_number(gold) is not None and not any(map(str.isalpha, gold))
