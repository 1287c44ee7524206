"""The words in which objectives ask for data. Apart from the records, which import Arrow."""

from enum import IntEnum
from typing import Literal

Needs = Literal["text", "labels", "pairs", "triples"]
LossOn = Literal["auto", "completion", "assistant_turns"]


class Kind(IntEnum):
    """What the data says of an answer."""

    UNDESIRABLE = 0
    DESIRABLE = 1
    GOLD = 2
    UNLABELLED = 3
