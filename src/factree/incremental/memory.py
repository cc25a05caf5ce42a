"""What a smoother carries from one update to the next, besides its tree."""

from dataclasses import dataclass, field


@dataclass
class Memory:
    """Plain numbers, so that they can be saved."""

    serial: int = 0  # of the next factor
    step: int = 0  # updates that brought variables
    updates_since_due: int = 0
    fill_per_factor: float = 0.0
    is_root_form: bool = False  # whether the tree is eliminated by QR
    updates_in_root_form: int = 0
    free_directions: int = 0  # of groups that wait
    least_pivot: float = 0.0  # of its diagonal entry; QR holds an unknown with less
    noise_scale: float = 1.0
    strictness: float = 1.0  # see `tolerances_for`
    information: dict[str, list[float]] = field(default_factory=dict)  # see `equalities`

    def copy(self) -> "Memory":
        """Several times quicker than `dataclasses.replace`."""
        copied = object.__new__(Memory)
        copied.__dict__ = self.__dict__.copy()
        return copied
