"""The parameter vector: the names of its entries, and the allocation of their indices."""

from typing import NamedTuple

# parameter_vector[ZERO] is always 0. An absent coefficient or loading has this index.
ZERO = 0


class Parameter(NamedTuple):
    """A parameter's name: its group, and its label within the group."""

    group: str
    label: str

    def __str__(self) -> str:
        return f"{self.group}[{self.label}]" if self.label else self.group


# The name of a parameter that the model itself fixes at 0.
ALWAYS_ZERO = Parameter("zero", "")


class ParameterAllocator:
    """The parameters of a design under construction. Their order is part of the saved format."""

    def __init__(self) -> None:
        self.indices = {ALWAYS_ZERO: ZERO}

    def __len__(self) -> int:
        return len(self.indices)

    def allocate_index(self, group: str, *label_parts: object) -> int:
        """Return a parameter's index, allocating the next one if it is new. Empty `label_parts` are omitted."""
        label = ", ".join(str(part) for part in label_parts if part)
        return self.indices.setdefault(Parameter(group, label), len(self.indices))
