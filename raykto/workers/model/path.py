"""How sequences go through a model."""

from dataclasses import dataclass
from typing import Literal

from raykto.workers.model.packed.packing import Kernel

Fusion = Literal["none", "cpu kernels", "compiled modules", "compiled layers"]


@dataclass(frozen=True)
class Path:
    """The default is the model's own forward."""

    kernel: Kernel | None = None  # for attention over prefix trees
    blocked_head: bool = False
    fusion: Fusion = "none"

    @property
    def packed(self) -> bool:
        return self.kernel is not None

    @property
    def compiled(self) -> bool:
        return self.fusion in ("compiled modules", "compiled layers")

    def __str__(self) -> str:
        notes = {
            "FlexAttention": self.kernel == "flex",
            "the model's own head": not self.blocked_head,
            "compiled": self.fusion == "compiled layers",
            "compiled norms and MLPs": self.fusion == "compiled modules",
        }
        return ", ".join(["packed" if self.packed else "unshared", *(note for note, holds in notes.items() if holds)])
