"""Names for Rondel's own calls, with the fields that the timeline and the errors need."""

from typing import Literal

Role = Literal["gradients", "weights", "step", "checksums"]
"""A role says what a call carries for an optimizer. `rondel report` groups calls by role."""


class Label(str):
    """A call's name, which is accepted wherever a name is. No program parses the text.

    `optimizer` and `bucket` are numbers. `part` counts from 0 the calls of one reduction of a
    bucket, or of one step. `remedy` ends the error if other ranks wait in other calls. A call
    that is started with a step needs none, since the core knows the remedy for gradients.
    """

    role: Role | None
    optimizer: int | None
    bucket: int | None
    part: int
    remedy: str

    def __new__(
        cls,
        text: str,
        *,
        role: Role | None = None,
        optimizer: int | None = None,
        bucket: int | None = None,
        part: int = 0,
        remedy: str = "",
    ) -> "Label":
        label = super().__new__(cls, text)
        label.role, label.optimizer, label.bucket = role, optimizer, bucket
        label.part, label.remedy = part, remedy
        # The core reads this one attribute: see `set_name` in csrc/bindings/group.hpp.
        numbers = (-1 if number is None else number for number in (optimizer, bucket, part))
        vars(label)["_label_fields"] = role or "", *numbers, remedy
        return label

    def with_part(self, part: int, suffix: str) -> "Label":
        """Return the label of a further call that belongs with this one."""
        return Label(
            f"{self}{suffix}",
            role=self.role,
            optimizer=self.optimizer,
            bucket=self.bucket,
            part=part,
            remedy=self.remedy,
        )


def name_of_part(name: str | None, part: int, suffix: str) -> str | None:
    """Return the name for one of several calls that serve a single request, keeping any label."""
    if isinstance(name, Label):
        return name.with_part(name.part + part, suffix)
    return None if name is None else f"{name}{suffix}"


EVERY_RANK_MUST_CALL = "Make that call on every rank, even if only one uses its result."
