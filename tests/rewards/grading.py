"""Episodes made of given texts, and their scores."""

import asyncio

from covey import data
from covey.config.sections import RewardSettings
from covey.rewards import Grader
from covey.rewards.failures import count_failures
from covey.types import Episode, Group


def grader_of(name, **settings):
    return Grader([RewardSettings(name=name, **settings)])


def groups_of(rows, *texts):
    """A group for each row, with an episode for each of its texts."""
    return [
        Group(example, [Episode([5, 6, 7], [0, 1, 1], None, None, None, t, "stop", 0) for t in row])
        for example, row in zip(data.load(rows, "data.train"), texts, strict=True)
    ]


def grade(grader, groups, **progress):
    grader.check([group.example for group in groups])
    asyncio.run(grader.grade(groups, **progress))
    return [episode.reward for group in groups for episode in group.episodes]


def failures(groups, name):
    """For how many episodes the reward raised, and for how many it timed out."""
    return count_failures([episode for group in groups for episode in group.episodes], name)


def grade_texts(grader, *texts):
    """Each of `texts` is a group."""
    return grade(grader, groups_of([{"prompt": "Q", "answer": "1"}] * len(texts), *texts))
